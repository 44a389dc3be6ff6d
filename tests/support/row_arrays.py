"""Runs the plans of the GPU's sorts on arrays in several layouts, and checks them against NumPy."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import strategies as st

from lanewise.blocks.rows import RowArray, Rows
from lanewise.core.dtypes import named
from lanewise.ir import Address, Schedule
from lanewise.kernels.sort.gpu.block.launches import sort_rows
from lanewise.kernels.sort.problem import Segments, Sort
from lanewise.targets.cuda.traits import H100
from lanewise.targets.interpreter import Interpreter
from lanewise.targets.opencl.traits import PORTABLE
from support import sorting
from support.schedules import Guarded, run_schedule, traits_of
from support.sorting import DISTRIBUTIONS, KEY_TYPES, assert_same_bits, assert_sorted, make_keys

EIGHT_LANES = Interpreter(
    "eight", replace(PORTABLE, name="eight", warp_size=8, has_shuffles=True, shared_bytes=16 << 10)
)
CUDA = pytest.param("cuda", marks=pytest.mark.gpu)
MODELS = ("interpreter", "interpreter:portable", EIGHT_LANES)
CARRIES = (None, "int64", "int32", "uint8", "uint64")  # signed for indices, unsigned for a payload
LAYOUTS = ("rows", "misaligned", "columns", "stepped")
# Few processors give each block several tiles, and waiting blocks make a look-back meet unfinished tiles.
LONG_ROW_MODELS = {
    "h100": Interpreter("h100", replace(H100, processors=2), waiting_blocks=7),
    "portable": Interpreter("portable", replace(PORTABLE, processors=1)),
    "narrow": Interpreter(
        "narrow",
        replace(PORTABLE, warp_size=8, has_shuffles=True, block_threads=128, shared_bytes=16 << 10, processors=2),
    ),
}


class Output:
    """A guarded array in one of the layouts."""

    def __init__(self, shape, dtype, layout):
        whole = {"columns": shape[::-1], "stepped": (*shape, 2)}.get(layout, shape)
        self._guarded = Guarded(whole, dtype, np.dtype(dtype).itemsize * (layout == "misaligned"))
        array = self._guarded.array
        self.array = array.T if layout == "columns" else array[..., 0] if layout == "stepped" else array
        self._between = array[..., 1] if layout == "stepped" else np.zeros(0)
        self._before = self._between.tobytes()

    def checked(self):
        self._guarded.checked()
        assert self._between.tobytes() == self._before
        return self.array


def laid_out(array, layout):
    output = Output(array.shape, array.dtype, layout)
    output.array[...] = array
    return output


def run_sort(device, plan, keys, descending=False, carry=None, layouts=("rows", "rows"), offsets=None):
    """The sorted keys, what they carried, and the payload. With one layout the sort is in place."""
    payload = make_keys(keys.shape, carry or "uint8", seed=1)
    inputs = [laid_out(array, layouts[0]) for array in (keys, payload)]
    outputs = (
        inputs if len(layouts) == 1 else [Output(keys.shape, array.dtype, layouts[1]) for array in (keys, payload)]
    )
    arrays = [operand.array for operand in (*inputs, *outputs)]
    row_arrays = [row_array(array, slot) for slot, array in enumerate(arrays, 1)]
    row_arrays = row_arrays[2:] * 2 if outputs is inputs else row_arrays
    sort = Sort(rows_of(keys), row_arrays[0], descending, row_arrays[2])
    if carry:
        carried = (
            {"indices": row_arrays[3]}
            if carry[0] == "i"
            else {"payload": row_arrays[1], "sorted_payload": row_arrays[3]}
        )
        sort = sort._replace(**carried)
    if offsets is not None:
        sort = sort._replace(segments=Segments(row_array(offsets, 0), len(offsets) - 1))
    given = [np.zeros(1) if offsets is None else offsets, *arrays[:2]]
    run_schedule(device, plan(sort, traits_of(device)), given, arrays[2:], filled=False)
    return *(output.checked() for output in outputs), payload


def row_array(array, slot):
    step, *strides = (stride // array.itemsize for stride in array.strides[::-1])
    return RowArray(named(array.dtype.name), Address(slot), step, tuple(strides), array.ctypes.data % 16)


def rows_of(keys):
    return Rows(keys.shape[-1], keys.shape[:-1][::-1])


def check_sort(device, plan, keys, descending=False, carry=None, layouts=("rows", "rows"), offsets=None):
    values, carried, payload = run_sort(device, plan, keys, descending, carry, layouts, offsets)
    if offsets is None:
        order = sorting.stable_order(keys, -1, descending)
    else:
        order = sorting.segmented_order(keys, offsets, descending)
    (assert_same_bits if carry else assert_sorted)(values, np.take_along_axis(keys, order, -1))
    if carry:
        assert np.array_equal(carried, order if carry[0] == "i" else np.take_along_axis(payload, order, -1))


def in_shape(plan, shape):
    return lambda sort, _: plan(sort, shape)


def plan_whole(sort, shape):
    return Schedule((sort_rows(sort, shape),))


def draw_keys(data, shape):
    return make_keys(shape, data.draw(st.sampled_from(KEY_TYPES)), data.draw(st.sampled_from(DISTRIBUTIONS)))


def draw_call(data, carries=CARRIES):
    layouts = st.lists(st.sampled_from(LAYOUTS), min_size=1, max_size=2)
    return data.draw(st.tuples(st.booleans(), st.sampled_from(carries), layouts))
