"""Builtin functions for the inner steps of a call, which take several times as long through Python and ctypes.

They are LLVM text, compiled at first use like a kernel, so the wheel stays pure Python. Each is one routine for all
calls: what is particular to a call stands in tables, which the function object holds as its `self`.
"""

from __future__ import annotations

import ctypes
import re
import struct
from collections.abc import Callable, Sequence
from functools import cache
from hashlib import sha256
from importlib.resources import files
from string import Template
from typing import Any

from lanewise.core.view import ALIGNMENT, MAX_RANK
from lanewise.targets import disk

_FILES = ("python", "arguments", "launching", "matching")
_new_function = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)


def builtin(name: str, *state: object) -> Callable[..., Any]:
    """The routine of this name, with `state` as its `self`."""
    function: Callable[..., Any] = _new_function(_methods()[name], state, None)
    return function


def table(words: Sequence[int]) -> bytes:
    return struct.pack(f"{len(words)}q", *words)


def text() -> str:
    parts = [files(__package__).joinpath(f"{name}.ll").read_text() for name in _FILES]
    constants = {"max_rank": MAX_RANK, "address_mask": ALIGNMENT - 1, "head_bytes": object.__basicsize__}
    return Template("".join(parts)).substitute(constants)


@cache
def _methods() -> dict[str, int]:
    """The address of each routine's PyMethodDef."""
    import llvmlite.binding as llvm

    from lanewise.targets.cpu import compiler
    from lanewise.targets.cpu.traits import host_processor

    source = text()
    key = sha256((compiler.toolchain(host_processor()) + source).encode()).hexdigest()
    code = disk.read(key)
    if code is None:
        code = compiler.compile_text(source, host_processor())
        disk.write(key, code)
    with compiler.lock:
        for name in re.findall(r"^declare \w+ @(\w+)", source, re.MULTILINE):
            llvm.add_symbol(name, ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value)
        engine = compiler.load_object(code)
        names = re.findall(r"^@(\w+)_method", source, re.MULTILINE)
        methods = {name: engine.get_global_value_address(f"{name}_method") for name in names}
        engine.detach()  # function objects point into this code until the process ends
    return methods
