"""The interpreter's global memory."""

import numpy as np

from lanewise.targets.device import Footprint
from lanewise.targets.interpreter.memory import GlobalMemory


def test_pointers_tell_apart_all_the_arrays_that_a_call_may_have():
    cells = np.arange(2 * 65536 + 256, dtype=np.uint32)  # a concat's inputs, their scales, and its post-ops' operands
    addresses = range(cells.ctypes.data, cells.ctypes.data + cells.nbytes, 4)
    memory, last = GlobalMemory(addresses, [Footprint(0, 4, True, False)] * cells.size, 0), cells.size - 1
    pointers = np.array([memory.pointers[last]], np.int64)
    (start,), _ = memory.locate(pointers, 4, np.zeros(1, int), is_write=False, is_covering=False)
    assert memory.data[start : start + 4].view(np.uint32).tolist() == [last]
