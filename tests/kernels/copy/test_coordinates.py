"""Inputs without memory, whose elements are their own offsets."""

import numpy as np
import pytest
from support.schedules import open_device, run_schedule, traits_of
from support.views import TYPES, Buffer, offsets, pick, random_shape, random_view

from lanewise.core.dtypes import BF16, S64, U8, U32, U64
from lanewise.core.view import COORDINATE, strided
from lanewise.formula.tracing import trace
from lanewise.formula.typed import compute
from lanewise.kernels.copy.planner import plan_map
from lanewise.problem.maps import Map


def random_coordinate(random, shape):
    """An index along one axis, or a row-major position among some."""
    counted = random.random(len(shape)) < pick(random, (0.5, 1))
    extents = np.where(counted, shape, 1)
    strides = [int(np.prod(extents[axis + 1 :])) * int(counted[axis]) for axis in range(len(shape))]
    dtype, offset = pick(random, ((U32, 0), (U32, 5), (U32, (1 << 31) - 9), (S64, 0), (S64, (1 << 32) - 9)))
    return strided(dtype, shape, strides, COORDINATE, offset=offset)


def check(device, formula, views, output):
    arrays = {place: Buffer(view, place) for place, view in enumerate(views) if view.slot != COORDINATE}
    result = Buffer(output, 9)
    values = [arrays[at].read() if at in arrays else offsets(view).astype(np.uint64) for at, view in enumerate(views)]
    result.expect(formula(*values))
    computation = compute(trace(formula, len(views)), tuple(view.dtype for view in views), (output.dtype,))
    schedule = plan_map(Map(computation, tuple(views), (output,)), open_device(device).traits)
    run_schedule(device, schedule, [each.bytes for each in arrays.values()], [result.bytes], filled=False)
    result.check()


def test_coordinates_beside_arrays_of_any_layout(device):
    for seed in range(4 if device == "opencl" else 24):
        random = np.random.default_rng(seed)
        shape, dtype = random_shape(random, pick(random, (3000, 80000))), pick(random, TYPES)
        array, output = random_view(random, shape, dtype, 0), random_view(random, shape, dtype, 1, is_output=True)
        views = [random_coordinate(random, shape), array, random_coordinate(random, shape)]
        check(device, lambda i, x, j, top=dtype.limits[1]: (i ^ x ^ j * 3) & top, views, output)


@pytest.mark.parametrize("has_array", [False, True])
def test_a_coordinate_alone_is_no_move_of_an_array(device, has_array):
    shape = (70, 9)
    views = [strided(U64, shape, (1, 70))] * has_array + [strided(U64, shape, (9, 1), COORDINATE)]
    check(device, lambda *values: values[-1], views, strided(U64, shape, (12, 1), slot=int(has_array)))


@pytest.mark.parametrize("dtype", [U8, BF16])
@pytest.mark.parametrize("strides", [(1000, 1), (1, 4096)])
def test_a_coordinate_changes_neither_the_tile_nor_the_traffic(dtype, strides):
    shape, traits = (4096, 1000), traits_of("interpreter")
    x, output = strided(dtype, shape, strides), strided(dtype, shape, slot=1)

    def launch(formula, *views):
        computation = compute(trace(formula, len(views)), tuple(view.dtype for view in views), (dtype,))
        (only,) = plan_map(Map(computation, views, (output,)), traits).launches
        return only.detail.tile, only.shared_bytes, only.work

    assert launch(lambda x, i: x + i, x, strided(S64, shape, slot=COORDINATE)) == launch(lambda x: x + 1, x)
