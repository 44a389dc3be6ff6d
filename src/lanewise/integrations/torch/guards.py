"""Makes a compiled graph depend on what a fused function reads from its surroundings.

Dynamo does not look into a module's `__getattr__`. It takes the value as it comes, and its guard reads the attribute
again at every call. So each fused function has a module, whose attributes give its formulas as they are just now.
"""

from __future__ import annotations

import itertools
import json
from collections.abc import Hashable
from functools import lru_cache, partial
from typing import Any

import torch

from lanewise.arrays import torch_private
from lanewise.formula.text import to_text
from lanewise.formula.tracing import Formula

# An attribute's name stands for a way of calling, the same for all functions.
_names: dict[Hashable, str] = {}
_forms: dict[str, Hashable] = {}
_numbers = itertools.count()


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def attribute_for(module: Any, form: Hashable) -> str:
    """The attribute that holds the formula and its numbers as JSON, or "" if the call must leave the graph."""
    name = _names.setdefault(form, f"form{next(_numbers)}")
    _forms[name] = form
    module.__getattr__ = partial(_read, module.tracer_for)
    return "" if _has_pending_changes(module.tracer_for(form).current().surroundings) else name


def _read(tracer_for: Any, name: str) -> str:
    if name not in _forms:
        raise AttributeError(name)
    trace = tracer_for(_forms[name]).current()
    return _text(trace.formula, json.dumps(trace.numbers) if trace.numbers else "[]")


@lru_cache(maxsize=1024)
def _text(formula: Formula, numbers: str) -> str:
    return f"[{json.dumps(to_text(formula))}, {numbers}]"


def _has_pending_changes(surroundings: Any) -> bool:
    """Whether the code that is being compiled has assigned to them. Dynamo does so only once its graph has run."""
    if (changes := torch_private.pending_changes()) is None:
        return True
    names, changed = changes
    is_held = any(identity in surroundings.holders or not surroundings.is_complete for identity in changed)
    return is_held or bool(surroundings.names & names)
