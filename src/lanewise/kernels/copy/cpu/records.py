"""Launch arguments with names. One dataclass holds a planner's ints and, in the kernel, the values they arrive as."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import fields
from typing import Any, TypeVar

from lanewise import ir
from lanewise.core.dtypes import S64
from lanewise.ir import Value

Word = TypeVar("Word", int, Value)
Record = TypeVar("Record")


def words_of(record: object) -> list[Any]:
    return list(vars(record).values())


def declare(name: str, record_type: Callable[..., Record]) -> Record:
    return record_type(*ir.parameters(name, S64, len(fields(record_type))))  # type: ignore[arg-type]
