"""What takes more than one launch: that it is right, and that the plan tells of it."""

import re

import numpy as np
import pytest
from support.problems import TYPING
from support.quantization import assert_quantized, sample, spread
from support.schedules import Guarded, run_schedule, traits_of, view_of

import lanewise as lw
from lanewise.core.dtypes import F32, S64, U32, named
from lanewise.core.view import COORDINATE, strided
from lanewise.formula.shapes import along
from lanewise.formula.tracing import trace
from lanewise.kernels.plan import plan
from lanewise.problem import Problem, QuantisedStore, Store
from lanewise.problem.scaling import Table

PLANNERS = ["interpreter", "cpu", "interpreter:portable"]


@lw.fuse
def centre(x):
    shifted = x - lw.math.row_max(x)
    return shifted * 4 - lw.math.row_sum(shifted)


@pytest.mark.parametrize("where", PLANNERS)
@pytest.mark.parametrize(("name", "shape"), [("fp8_128x128", (130, 20, 5)), ("nvfp4", (18, 33, 70))])
def test_blocks_in_two_axes_follow_statistics_along_a_third(where, name, shape):
    x = np.random.default_rng(0).integers(-3, 4, shape).astype(np.float32)
    shifted = x - x.max(-1, keepdims=True)
    expected = shifted * 4 - shifted.sum(-1, keepdims=True)
    format = lw.Format(name, axis=1, group=(128, 128) if name == "fp8_128x128" else (16, 16))
    with lw.use(where):
        assert_quantized(centre(x, quantize=format), expected)
        plain, q = centre(x, quantize=(None, format), out=(x, None))
    np.testing.assert_array_equal(plain, expected)
    assert_quantized(q, expected)


def temporaries_and_bytes(*call, **options):
    with lw.use("interpreter"):
        text = str(lw.plan(*call, **options))
    sizes = [int(size) for size in re.findall(r"temporary of (\d+) bytes", text)]
    return sizes, int(re.search(r"bytes moved: (\d+)", text)[1])


def test_one_launch_has_no_temporary():
    assert temporaries_and_bytes(lw.quantize, sample((8, 256)), "fp8_row") == ([], 8 * (256 * 3 + 4))


def test_a_plan_counts_the_copy_of_a_blocked_input():
    x = lw.reorder(sample((16, 256)), "AB16a4b")
    assert temporaries_and_bytes(lw.quantize, x, "fp8_row") == ([16 * 256 * 2], 16 * (256 * 7 + 4))


def test_a_plan_counts_each_reading_of_an_input():
    (partials,), moved = temporaries_and_bytes(lw.quantize, sample((8, 256)), "fp8_tensor")
    assert moved == 8 * 256 * 5 + 4 + 2 * partials


def test_an_input_that_no_statistic_needs_is_counted_once():
    x = np.empty((2, 1_200_000), np.float32)
    sizes, moved = temporaries_and_bytes(lw.fuse(lambda x, y: y / lw.math.row_sum(x)), x, x.copy())
    assert sorted(sizes) == [2 * 4, 2 * 19 * 4] and moved == 3 * x.nbytes + 2 * sum(sizes)


@pytest.mark.parametrize("where", PLANNERS)
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("sides", [(1, 1, 32), (1, 1, 7), (1, 16, 1), (2, 5, 128), (2, 1, 1)])
def test_grouped_inputs_are_read_in_place(where, order, sides):
    random, shape = np.random.default_rng(0), (4, 33, 264)
    x = np.asarray(random.integers(-3, 4, shape), np.float32, order)
    scales = np.asarray(random.integers(1, 99, -(-np.array(shape) // sides)), np.float32, order)
    out = Guarded(shape, np.float32)
    formula = trace(lambda x, scale: x * scale - along("max", [-1], x * scale), 2)
    inputs = view_of(x, 0), view_of(scales, 1).spread(shape, sides)
    schedule = plan(Problem(shape, formula, inputs, (Store(view_of(out.array, 2), F32),), TYPING), traits_of(where))
    assert not any("input" in temporary.purpose for temporary in schedule.temporaries)
    run_schedule(where, schedule, [x, scales], [out.array])
    scaled = x * spread(scales, sides, shape)
    np.testing.assert_array_equal(out.checked(), scaled - scaled.max(-1, keepdims=True))


@pytest.mark.parametrize("where", PLANNERS)
@pytest.mark.parametrize(
    ("dtype", "strides", "offset"), [(U32, (0, 0, 1), 0), (U32, (5, 1, 0), 3), (S64, (1, 700, -3), 1 << 35)]
)
def test_a_coordinate_is_its_own_offset(where, dtype, strides, offset):
    shape = (3, 5, 203)
    x, out = np.random.default_rng(0).integers(-999, 999, shape, np.int32), Guarded(shape, np.int64)
    inputs = view_of(x, 0), strided(dtype, shape, strides, COORDINATE, offset=offset)
    formula = trace(lambda x, place: place + along("max", [-1], x + place), 2)
    problem = Problem(shape, formula, inputs, (Store(view_of(out.array, 1), S64),), TYPING)
    run_schedule(where, plan(problem, traits_of(where)), [x], [out.array])
    places = offset + np.tensordot(strides, np.indices(shape), 1)
    np.testing.assert_array_equal(out.checked(), places + (x + places).max(-1, keepdims=True))


@pytest.mark.parametrize("where", PLANNERS)
def test_a_quantised_result_may_overwrite_the_input_of_later_launches(where):
    x, e4m3 = sample((8, 8, 8), "float8_e4m3fn"), named("float8_e4m3fn")
    values, formats = x.astype(np.float32), [lw.Format("fp8_row", axis=axis) for axis in range(3)]
    results = [lw.quantize(np.zeros_like(x), format) for format in formats]
    results[0] = lw.Quantized(x, results[0].scales, formats[0])
    arrays = [array for q in results for array in (q.data, q.scales)]
    outputs = []
    for axis, q in enumerate(results):
        data, scales = view_of(q.data, 2 * axis + 1), view_of(q.scales, 2 * axis + 2)
        spans = tuple(int(other != axis) for other in range(3))
        outputs.append(QuantisedStore(data, e4m3, q.format._recipe, spans, (Table.of(scales, 3),), (scales,)))
    problem = Problem(x.shape, trace(lambda x: (x, x, x), 1), (view_of(x, 0),), tuple(outputs), TYPING)
    run_schedule(where, plan(problem, traits_of(where)), [x], arrays)
    for q in results:
        assert_quantized(q, values)
