"""The CPU's sorts keep the limit on scratch that docs/sorting.md states. Nothing here is run, only planned."""

from dataclasses import replace
from itertools import product

import pytest
from support.problems import sorting

from lanewise.core.dtypes import BF16, F32, F64, S8, S32, S64, U8, U16, U32
from lanewise.core.view import strided
from lanewise.kernels.plan import plan
from lanewise.problem import Runs
from lanewise.targets.cpu.traits import host_traits

BLOCK = 1 << 15
LENGTHS = (100, 256, 3000, BLOCK, 1 << 16, (1 << 18) - 1, 1 << 18, 10**6, (1 << 24) + 1, (1 << 32) + 1)
SHAPES = [(rows, length) for length in LENGTHS for rows in (1, 60, (1 << 32) // length + 1)]
IN_PLACE = frozenset({(1, 0), (4, 3)})

pytestmark = [
    pytest.mark.parametrize("dtype", [S8, BF16, F32, F64], ids=str),
    pytest.mark.parametrize("traits", [replace(host_traits(), processors=n) for n in (2, 128)], ids=["2", "128"]),
]


def assert_within(schedule, keys, index_type=None, may_copy=False):
    each = 2 * (keys.dtype.bytes + index_type.bytes) if index_type else keys.dtype.bytes
    limit = 0 if keys.shape[-1] <= BLOCK and not may_copy else each * keys.size * 1.05 + 16e6
    assert schedule.scratch_bytes <= limit, (keys.shape, index_type)
    # Nor does scratch hide in the threads' own memory.
    assert all(launch.shared_bytes <= (1 << 20) + keys.size // 1000 for launch in schedule.launches)


def index_types(length):
    return {next(each for each in (U8, U16, U32, S64) if length - 1 <= each.limits[1]), S64}


def sorts(dtype, shape, **segments):
    """Each problem, and the type of the indices that its limit allows for."""
    axis, keys, result = len(shape) - 1, strided(dtype, shape), strided(dtype, shape, slot=1)
    for view in (result, strided(dtype, shape, [2 * stride for stride in keys.strides], slot=1)):
        yield sorting(axis, keys, keys=view, **segments), None
    for index_type, view in product(index_types(shape[-1]), (result, None)):
        yield sorting(axis, keys, keys=view, indices=strided(index_type, shape, slot=2), **segments), index_type
    for value_type in (U8, S64):
        source, target = (strided(value_type, shape, slot=slot) for slot in (3, 4))
        yield sorting(axis, keys, source, keys=result, values=target, **segments), S64


def test_rows(dtype, traits):
    for shape in SHAPES:
        for problem, index_type in sorts(dtype, shape):
            keys = problem.inputs[0]
            for aliases in (frozenset(), IN_PLACE)[: 1 + (problem.selected.keys == keys._replace(slot=1))]:
                assert_within(plan(problem, traits, aliases), keys, index_type)


def test_rows_along_an_outer_axis(dtype, traits):
    for shape in ((3000, 1 << 17), (1 << 22, 100)):
        keys, result = strided(dtype, shape), strided(dtype, shape, slot=1)
        for index_type in (None, U32):
            problem = sorting(0, keys, keys=result, indices=index_type and strided(index_type, shape, slot=2))
            assert_within(plan(problem, traits), keys, index_type, may_copy=True)


def test_segments(dtype, traits):
    for length in LENGTHS[3:]:
        for problem, index_type in sorts(dtype, (length,), segments=strided(S32, (1000,), slot=5)):
            assert_within(plan(problem, traits), problem.inputs[0], index_type, may_copy=True)


def test_topk(dtype, traits):
    for (rows, length), share in product(SHAPES, (1000, 40, 3, 1)):
        keys, shape = strided(dtype, (rows, length)), (rows, length // share or 1)
        for index_type in index_types(length):
            best, indices = strided(dtype, shape, slot=1), strided(index_type, shape, slot=2)
            assert_within(plan(sorting(1, keys, keys=best, indices=indices, is_top=True), traits), keys, index_type)


def test_groups(dtype, traits):
    for length, index_type in product(LENGTHS, (None, S64)):
        keys, indices = strided(dtype.raw, (length,)), index_type and strided(S64, (length,), slot=2)
        runs = Runs(0, strided(S64, (length + 1,), slot=3), strided(S64, (1,), slot=4))
        problem = sorting(0, keys, keys=keys._replace(slot=1), indices=indices, runs=runs)
        assert_within(plan(problem, traits), keys, index_type, may_copy=True)
