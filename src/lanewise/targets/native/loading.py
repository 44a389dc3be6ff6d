"""From the builtins' LLVM text to code in this process."""

from __future__ import annotations

import ctypes
import re
from importlib.resources import files
from string import Template

import llvmlite.binding as llvm

from lanewise.core.view import ALIGNMENT, LOW_ADDRESSES, MAX_RANK
from lanewise.targets.cpu import compiler
from lanewise.targets.cpu.float_modes import modes_text
from lanewise.targets.cpu.traits import Processor, host_processor

_FILES = ("python", "modes", "arguments", "launching", "matching")


def builtins_text(processor: Processor) -> str:
    template = Template("".join([files(__package__).joinpath(f"{name}.ll").read_text() for name in _FILES]))
    return modes_text(processor) + template.substitute(
        low_addresses=LOW_ADDRESSES, max_rank=MAX_RANK, address_mask=ALIGNMENT - 1, head_bytes=object.__basicsize__
    )


def load_methods() -> dict[str, int]:
    """The address of each routine's PyMethodDef."""
    text = builtins_text(host_processor())
    with compiler.lock:
        for name in re.findall(r"^declare \w+ @(_?Py\w+)", text, re.MULTILINE):
            llvm.add_symbol(name, ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value)
        engine = compiler.load_object(compiler.host_object(text))
        names = re.findall(r"^@(\w+)_method", text, re.MULTILINE)
        methods = {name: engine.get_global_value_address(f"{name}_method") for name in names}
        engine.detach()  # function objects point into this code until the process ends
    return methods
