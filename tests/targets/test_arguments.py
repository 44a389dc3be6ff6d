"""The packing of a launch's arguments, against ctypes."""

import ctypes
import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.processors import PROCESSORS
from support.schedules import run_schedule

from lanewise import ir
from lanewise.core.dtypes import F32, F64, POINTER, S32, S64, U32, U64
from lanewise.ir import Address, Launch, Number
from lanewise.ir.program import Parameter, Signature
from lanewise.targets.arguments import ArgumentLayout, PackedArguments
from lanewise.targets.cpu.compiler import compile_text
from lanewise.targets.native.loading import builtins_text

WIDE = {POINTER: ctypes.c_uint64, U64: ctypes.c_uint64, S64: ctypes.c_int64, F64: ctypes.c_double}
C_TYPES = WIDE | {U32: ctypes.c_uint32, S32: ctypes.c_int32, F32: ctypes.c_float}
ADDRESSES = [1 << 40, 4096, (1 << 63) + 16]
INTEGERS = st.integers(-(1 << 65), 1 << 65)


def packer(parameters, arguments):
    signature = Signature._make([None] * len(Signature._fields))._replace(name="test", parameters=parameters)
    return PackedArguments().add_arguments(ArgumentLayout(signature), Launch(None, 1, arguments)).packer()


@given(st.permutations(list(C_TYPES)), st.data())
def test_a_block_holds_what_c_would_make_of_each_entry(dtypes, data):
    arguments, numbers, expected = {"undeclared": [1]}, [], {}
    for dtype in dtypes:
        values = data.draw(st.lists(st.floats(allow_nan=False) | INTEGERS if dtype.is_float else INTEGERS, max_size=3))
        entries = arguments[dtype.name] = list(values)
        for index, value in enumerate(values):
            if dtype is POINTER:
                entries[index], values[index] = Address(index - 1, value), ADDRESSES[index - 1] + value
            elif data.draw(st.booleans()):
                entries[index] = Number(len(numbers))
                numbers.append(value)
        expected[dtype] = bytes((C_TYPES[dtype] * 3)(*values))
    pack = packer([Parameter(dtype.name, dtype, 3, is_padded=True) for dtype in dtypes], arguments)
    in_order = sorted(dtypes, key=lambda dtype: dtype not in WIDE)
    assert pack(ADDRESSES, numbers, None) == b"".join(map(expected.get, in_order)) + bytes(4)


def test_a_planners_mistake_raises_and_writes_nowhere():
    parameters = [Parameter("count", U32, 1)]
    with pytest.raises(AssertionError, match="kernel test has 2 count entries, where 1 to 1"):
        packer(parameters, {"count": [1, 2]})
    with pytest.raises(TypeError):
        packer(parameters, {"count": [0.5]})
    with pytest.raises(IndexError):
        packer(parameters, {"count": [Number(1)]})([], [7], None)


@dataclass(frozen=True)
class StoreLast:
    padded: bool

    def build(self, traits):
        with ir.building("last", traits) as builder:
            ir.store(ir.parameter("cell", POINTER), 0, ir.parameter("table", U32, 3, 2, padded=self.padded))
        return builder.finish()


def test_a_missing_argument_or_entry_is_an_error_unless_the_kernel_pads_it(device):
    cell = np.full(1, 9, np.uint32)

    def run(padded, **arguments):
        launch = Launch(StoreLast(padded), 1, {"cell": [Address(0)], **arguments})
        run_schedule(device, ir.Schedule((launch,)), [], [cell])

    for padded in (False, True):
        with pytest.raises(AssertionError, match="kernel last lacks its argument table"):
            run(padded)
    with pytest.raises(AssertionError, match="kernel last has 2 table entries, where 3 to 3"):
        run(False, table=[5, 6])
    assert cell == 9
    run(True, table=[5, 6])
    assert cell == 0


@pytest.mark.parametrize("name", PROCESSORS)
def test_the_builtins_compile_for_other_processors(name):
    assert b"PyEval_SaveThread" in compile_text(builtins_text(PROCESSORS[name]), PROCESSORS[name])


def test_python_may_exit_while_a_daemon_thread_is_in_a_launch():
    script = """
import threading, numpy as np, lanewise as lw
plan = lw.plan(lw.eltwise, "square", np.ones(1 << 14, "f4"))
threading.Thread(target=lambda: all(plan().size for _ in iter(int, 1)), daemon=True).start()
while lw.stats().launches < 100:
    plan()
"""
    assert subprocess.run([sys.executable, "-c", script], timeout=60).returncode == 0
