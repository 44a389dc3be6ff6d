"""The join kernel on byte pieces that sheets cannot take: broadcast, cropped or blocked ones."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.schedules import traits_of
from support.views import check_join, pick, random_view

from lanewise.core.dtypes import U8, U16, U32
from lanewise.core.view import strided
from lanewise.ir import Schedule
from lanewise.kernels.map.gpu.join_plan import plan_join
from lanewise.kernels.map.gpu.tuning import TUNING

AS_IF_LARGE = TUNING._replace(tiny_join_elements=0, small_join_bytes=-1, few_sheet_rows=1 << 20)
on_devices = pytest.mark.parametrize("device", ["interpreter", "opencl", pytest.param("cuda", marks=pytest.mark.gpu)])
seeds = st.integers(0, 2**32)


def joined(device, whole, own, axis, is_split=False):
    """The spec of the one launch, once its result is checked."""
    traits = replace(traits_of(device), has_block_accesses=False)  # with them, two blocked pieces go by lane shifts

    def plan(pieces):
        return Schedule(tuple(plan_join(pieces, whole, axis, traits, AS_IF_LARGE, is_split)))

    (launch,) = check_join(device, whole, own, axis, is_split, plan).launches
    return launch.spec


@on_devices
@settings(max_examples=25)
@given(seeds)
def test_few_rows_become_the_laps_of_one(device, seed):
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
    assert spec.has_laps
    assert (spec.reading == "spliced") == (piece_type is not U32 and not is_split and min(lengths) > 3)


def blocked_join(device, channels, block, own_block, types=(U8, U8), pixels=37):
    def view(count, dtype, slot, size):
        blocks, order = ([(1, size)], (0, 1, 2)) if size else ([], (0, 2, 1))
        shape, random = (2, count, pixels), np.random.default_rng(count)
        return random_view(random, shape, dtype, slot, order=order, blocks=blocks, is_dense=True)

    own = [view(count, types[0], slot, own_block) for slot, count in enumerate(channels)]
    return joined(device, view(sum(channels), types[1], len(own), block)._replace(misalignment=0), own, 1)


@on_devices
@settings(max_examples=25)
@given(st.integers(0, 20), st.integers(1, 70), st.sampled_from([16, 32]), st.sampled_from([0, 16, 24, 32]))
def test_two_byte_pieces_are_spliced_into_blocks(device, half, second, block, own_block):
    first = 2 * half + 1
    has_two_seams = own_block == 24 and 24 < first < 32
    spec = blocked_join(device, (first, second), block, own_block)
    assert (spec.reading == "spliced") != has_two_seams


@on_devices
@pytest.mark.parametrize(
    ("channels", "own_block", "reading"),
    [
        ((19, 16, 45), 16, "spliced"),
        ((19, 13, 3, 2), 16, "spliced"),
        ((19, 12, 45), 16, "direct"),  # the second piece starts and ends in one chunk
        ((19, 18, 45), 16, "direct"),  # and here its last block does
        ((19, 18, 45), 0, "spliced"),
        ((19, 45), 8, "direct"),
    ],
)
def test_a_chunk_with_two_seams_is_not_spliced(device, channels, own_block, reading):
    assert blocked_join(device, channels, 16, own_block).reading == reading
