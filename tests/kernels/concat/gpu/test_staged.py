"""Concats and splits of dense, narrow pieces, which a GPU moves through shared memory."""

import dataclasses
from itertools import cycle

import numpy as np
import pytest
from support.schedules import Guarded, placed, run_schedule, traits_of, view_of
from support.views import pick

import lanewise as lw
from lanewise.formula.typed import move
from lanewise.ir import Schedule
from lanewise.kernels.concat.gpu.planner import plan_join
from lanewise.kernels.concat.gpu.staged import StagedSpec
from lanewise.kernels.concat.planner import plan_concat, plan_split
from lanewise.problem.maps import Map
from lanewise.targets import interpreter
from lanewise.targets.cuda.traits import H100
from lanewise.targets.interpreter.device import Interpreter

ONE_PROCESSOR = Interpreter("one processor", dataclasses.replace(H100, processors=1))
TYPES = ("uint8", "uint8", "uint16", "uint32", "uint64")


def check(device, rows, lengths, is_split, types=("uint8",), gap=0, shift=0, batches=1):
    """The whole has the first type, and the pieces any others in turn. It has a gap after each row and batch."""
    whole_type, *piece_types = map(np.dtype, (*types, types[0])[: max(len(types), 2)])
    ends = np.cumsum(lengths).tolist()
    values = np.random.default_rng(rows).integers(0, 256, (batches, rows, ends[-1]))
    outer = Guarded((batches, rows + 1, ends[-1] + gap), whole_type, shift * whole_type.itemsize)
    owns = [
        Guarded((batches, rows, length), dtype, shift * length % 8 * dtype.itemsize)
        for length, dtype in zip(lengths, cycle(piece_types))
    ]
    whole, arrays, expected = outer.array[:, :rows, : ends[-1]], [own.array for own in owns], outer.array.copy()
    expected[:, :rows, : ends[-1]] = values
    for array, part in [(whole, values)] if is_split else zip(arrays, np.split(values, ends[:-1], 2)):
        array[...] = part
    joined, pieces = view_of(whole, 0 if is_split else len(arrays)), []
    for slot, (array, end) in enumerate(zip(arrays, ends), is_split):
        own, part = view_of(array, slot), joined.slice(2, end - array.shape[2], end)
        source, target = (part, own) if is_split else (own, part)
        pieces.append(Map(move(source.dtype, target.dtype), (source,), (target,)))
    launches = plan_join(pieces, joined, 2, traits_of(device), is_split)
    launches = launches or (plan_split if is_split else plan_concat)(pieces, joined, 2, traits_of(device)).launches
    run_schedule(device, Schedule(tuple(launches)), *(([whole], arrays) if is_split else (arrays, [whole])))
    np.testing.assert_array_equal(np.concatenate([own.checked() for own in owns], 2), values)
    np.testing.assert_array_equal(outer.checked(), expected)
    return launches


def check_random(device, seed, elements):
    random = np.random.default_rng(seed)
    count, widest = pick(random, ((2, 3), (5, 2), (3, 200), (30, 20), (70, 3), (40, 90)))
    lengths = (random.integers(1, widest + 1, count) * pick(random, (1, 1, 4))).tolist()
    lengths[0] += seed % 4 > 0
    types = [pick(random, TYPES) for _ in range(pick(random, (1, 1, 1, 2, 3)))]
    batches = pick(random, (1, 1, 3))
    rows = max(elements // batches // sum(lengths), 16) + int(random.integers(40))
    gap, shift = pick(random, (0, 0, 0, 1, 16)), pick(random, (0, 0, 1, 4))
    return check(device, rows, lengths, random.random() < 0.5, types, gap, shift, batches)


@pytest.mark.parametrize(
    ("device", "seeds", "elements"),
    [
        (ONE_PROCESSOR, 24, 9000),
        pytest.param("opencl", 24, 300_000, marks=pytest.mark.large),
        pytest.param("cuda", 100, 300_000, marks=pytest.mark.gpu),
    ],
    ids=["interpreter", "opencl", "cuda"],
)
def test_dense_pieces_of_any_type_and_alignment_join_and_split_rightly(device, seeds, elements):
    specs = [launch.spec for seed in range(seeds) for launch in check_random(device, seed, elements)]
    assert sum(isinstance(spec, StagedSpec) for spec in specs) > 0.8 * seeds


@pytest.mark.parametrize("is_split", [False, True])
@pytest.mark.parametrize("lengths", [[1, 1, 1], [3, 3], [5 + piece % 6 for piece in range(40)], [1, 2] * 32])
def test_narrow_byte_pieces_move_each_sector_once(lengths, is_split):
    with interpreter.counting() as traffic:
        check(ONE_PROCESSOR, 256, lengths, is_split)
    assert traffic.sectors_read == traffic.sectors_written == 256 * sum(lengths) // 32


def test_a_split_takes_the_narrow_pieces_between_wide_ones_in_a_launch_of_their_own(monkeypatch):
    monkeypatch.setattr("lanewise.kernels.concat.gpu.tuning.LAUNCH_BOUNDARIES", 150)
    lengths = [3, 1, 7, 2, 1500, 5, 1100, 1, 2, 3]
    launches = check(ONE_PROCESSOR, 101, lengths, is_split=True)
    assert sum(isinstance(launch.spec, StagedSpec) for launch in launches) == 2


def test_each_staged_piece_has_its_own_scale():
    random, scales = np.random.default_rng(0), [0.5, None, 4.0]
    pieces = [placed(random.integers(-100, 100, (8000, n), np.int8)) for n in (3, 1, 5)]
    with lw.use("interpreter"):
        plan = lw.plan(lw.concat, pieces, 1, dtype="f32", scales=scales)
    assert "staged" in str(plan)
    np.testing.assert_array_equal(
        plan(pieces), np.concatenate([x * (scale or 1) for x, scale in zip(pieces, scales)], 1)
    )
