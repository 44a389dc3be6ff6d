"""The direct kernel on pieces that cannot be staged: broadcast, cropped or blocked ones."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.schedules import traits_of
from support.views import check_join, pick, random_view

import lanewise as lw
from lanewise.core.dtypes import U8, U16, U32
from lanewise.core.layout import dense_view
from lanewise.core.view import strided
from lanewise.formula.typed import move
from lanewise.ir import Schedule
from lanewise.kernels.concat.gpu import tuning
from lanewise.kernels.concat.gpu.planner import plan_join
from lanewise.kernels.concat.planner import plan_concat
from lanewise.problem.maps import Map
from lanewise.targets.cuda.traits import H100
from lanewise.targets.opencl.traits import XE_HPG

AS_IF_LARGE = {"TINY_ELEMENTS": 0, "SMALL_BYTES": -1, "FEW_ROWS": 1 << 20, "LEAST_VECTORS": 0}
on_devices = pytest.mark.parametrize("device", ["interpreter", "opencl", pytest.param("cuda", marks=pytest.mark.gpu)])
seeds = st.integers(0, 2**32)


def joined(device, whole, own, axis, is_split=False):
    """The spec of the one launch, once its result is checked."""
    traits = replace(traits_of(device), has_subgroup_accesses=False)  # with them, two blocked pieces go by shuffles

    def plan(pieces):
        with mock.patch.multiple(tuning, **AS_IF_LARGE):
            return Schedule(tuple(plan_join(pieces, whole, axis, traits, is_split)))

    (launch,) = check_join(device, whole, own, axis, is_split, plan).launches
    return launch.spec


@on_devices
@settings(max_examples=25)
@given(seeds)
def test_few_rows_are_fused_into_one(device, seed):
    random = np.random.default_rng(seed)
    is_split, (piece_type, whole_type) = (
        random.random() < 0.25,
        pick(random, [(U8, U8), (U8, U8), (U16, U8), (U32, U32)]),
    )
    tokens, heads = pick(random, (8, 16, 67, 81)), pick(random, (2, 3, 7))
    lengths = [17, *(pick(random, (3, 16, 16, 21, 50, 50, 155)) for _ in range(random.integers(1, 4)))]

    def piece(slot, length):
        pitch = length + pick(random, (0, 0, 5))
        across = pitch if is_split or random.random() < 0.5 else 0
        strides, shift = (heads * pitch + 3, across, 1), int(random.integers(4)) * piece_type.bytes
        return strided(piece_type, (tokens, heads, length), strides, slot, shift)

    own = [piece(slot, length) for slot, length in enumerate(lengths, is_split)]
    whole = strided(whole_type, (tokens, heads, sum(lengths)), slot=0 if is_split else len(own))
    spec = joined(device, whole, own, 2, is_split)
    assert spec.fused


@on_devices
@pytest.mark.parametrize("lengths", [(17, 50), (16, 32), (1, 2)])
@pytest.mark.parametrize("is_split", [False, True])
def test_a_row_takes_in_as_many_modes_as_it_needs(device, lengths, is_split):
    own = [
        strided(U8, (67, 3, 2, length), (12 * length, 3 * length, length, 1), slot)
        for slot, length in enumerate(lengths, is_split)
    ]
    own[1] = strided(U8, own[1].shape, (12 * lengths[1], lengths[1], 4 * lengths[1], 1), own[1].slot)
    whole = strided(U8, (67, 3, 2, sum(lengths)), slot=0 if is_split else 2)
    assert joined(device, whole, own, 3, is_split).fused == 2


def blocked_join(device, channels, block, own_block, images=2, pixels=37, dtype=U8, is_split=False):
    def view(count, slot, size):
        blocks, order = ([(1, size)], (0, 1, 2)) if size else ([], (0, 2, 1))
        shape, random = (images, count, pixels), np.random.default_rng(count)
        return random_view(random, shape, dtype, slot, order=order, blocks=blocks, is_dense=True)

    own = [view(count, slot, own_block) for slot, count in enumerate(channels, is_split)]
    whole = view(sum(channels), 0 if is_split else len(own), block)._replace(misalignment=0)
    return joined(device, whole, own, 1, is_split)


@on_devices
@settings(max_examples=25)
@given(st.integers(0, 20), st.integers(1, 70), st.sampled_from([16, 32]), st.sampled_from([0, 16, 24, 32]))
def test_two_byte_pieces_are_joined_into_layout_blocks(device, half, second, block, own_block):
    assert blocked_join(device, (2 * half + 1, second), block, own_block).is_blocked


@on_devices
@settings(max_examples=25)
@given(st.lists(st.integers(17, 50), min_size=2, max_size=4), st.sampled_from([8, 16, 32]), seeds)
def test_small_blocked_images_are_one_row_each(device, channels, block, seed):
    random = np.random.default_rng(seed)
    is_split = random.random() < 0.25
    own_block = 0 if is_split else pick(random, (0, 4, block, block))
    spec = blocked_join(
        device, channels, block, own_block, 35, pick(random, (2, 5, 9)), pick(random, (U8, U8, U16, U32)), is_split
    )
    assert spec.fused == 1


@pytest.mark.parametrize("tag", ["aBcd8b", "acdb"])
@pytest.mark.parametrize("is_cropped", [False, True])
def test_many_small_images_fill_their_thread_blocks(tag, is_cropped):
    def view(channels, slot, height):
        return dense_view(lw.Layout(tag), U16, (40_000, channels, height, 2))._replace(slot=slot).slice(2, 0, 2)

    whole, own = view(190, 2, 2 + is_cropped), [view(150, 0, 3), view(40, 1, 2)]
    parts = [whole.slice(1, 0, 150), whole.slice(1, 150, 190)]
    pieces = [Map(move(U16, U16), (piece,), (part,)) for piece, part in zip(own, parts)]
    blocks = sum(launch.blocks for launch in plan_concat(pieces, whole, 1, H100).launches)
    assert whole.size / blocks > 700


@pytest.mark.parametrize(("traits", "count", "launches"), [(H100, 520, 2), (XE_HPG, 100, 6)])
def test_more_pieces_than_a_table_holds_are_joined_in_batches_however_few_their_rows(traits, count, launches):
    whole = strided(U32, (3000, 3, count * 3), slot=count)
    own = [strided(U32, (3000, 3, 3), (12, 3, 1), slot) for slot in range(count)]
    pieces = [Map(move(U32, U32), (view,), (whole.slice(2, 3 * view.slot, 3 * view.slot + 3),)) for view in own]
    assert len(plan_concat(pieces, whole, 2, traits).launches) == launches
