"""The GPU's plans for long rows, called directly so that short rows reach every path."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.schedules import Guarded, placed, run_schedule, traits_of
from support.sorting import (
    DISTRIBUTIONS,
    KEY_TYPES,
    assert_same_bits,
    assert_sorted,
    expected_topk,
    make_keys,
    numpy_type,
    stable_order,
)

from lanewise.core import dtypes
from lanewise.core.dtypes import S64, named
from lanewise.ir import Address
from lanewise.kernels.sort.large import addressing, bounds, filling, job, radix, spreading, topk
from lanewise.kernels.sort.problem import Rows, Sort, Strip, TopK
from lanewise.targets.cuda.traits import H100
from lanewise.targets.interpreter import Interpreter, counting
from lanewise.targets.opencl.traits import PORTABLE

# Few processors give each group several tiles, and waiting groups make a look-back meet unfinished tiles.
MODELS = {
    "h100": Interpreter("h100", replace(H100, processors=2), waiting_blocks=7),
    "portable": Interpreter("portable", replace(PORTABLE, processors=1)),
    "narrow": Interpreter(
        "narrow",
        replace(PORTABLE, warp_size=8, has_shuffles=True, block_threads=128, shared_bytes=16 << 10, processors=2),
    ),
}


@pytest.fixture(
    params=[
        "h100",
        "portable",
        pytest.param("narrow", marks=pytest.mark.large),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ]
)
def gpu(request):
    return MODELS.get(request.param, request.param)


@pytest.fixture(params=["h100", pytest.param("cuda", marks=pytest.mark.gpu)])
def nvidia(request):
    return MODELS.get(request.param, request.param)


@pytest.fixture
def small_tiles(monkeypatch):
    """The interpreter's time goes by the keys that a thread holds."""
    monkeypatch.setattr(job, "TILES", dict.fromkeys(job.TILES, (256, 4, 2)))
    monkeypatch.setattr(job, "SMALL_TILE", (256, 4, 2))


def strip(array, slot):
    step, *strides = (stride // array.itemsize for stride in array.strides[::-1])
    return Strip(named(array.dtype.name), Address(slot), step, tuple(strides))


def rows_of(keys):
    length, *extents = keys.shape[::-1]
    return Rows(length, tuple(extents))


def check_sort(device, keys, descending=False, carry=None, *, in_place=False, values=True, columns=False):
    """`carry` is a signed type for indices, or an unsigned one for a payload. `columns` makes outputs column-major."""
    order, payload = stable_order(keys, -1, descending), make_keys(keys.shape, carry or "uint8", seed=1)
    is_indexed = payload.dtype.kind == "i"
    expected = np.take_along_axis(keys, order, -1)
    expected_carried = order.astype(carry) if is_indexed else np.take_along_axis(payload, order, -1)
    guards = [Guarded(keys.shape[:: -1 if columns else 1], array.dtype) for array in (keys, payload)]
    outputs = [guard.array.T if columns else guard.array for guard in guards]
    targets = [strip(array, slot) for slot, array in enumerate(outputs, 2)]
    sources = targets if in_place else [strip(keys, 0), strip(payload, 1)]
    if in_place:
        outputs[0][...], outputs[1][...] = keys, payload
    sort = Sort(rows_of(keys), sources[0], descending, targets[0] if values else None)
    if carry:
        sort = sort._replace(
            **{"indices": targets[1]} if is_indexed else {"payload": sources[1], "sorted_payload": targets[1]}
        )
    run_schedule(device, radix.plan_radix(job.Job(sort), traits_of(device)), [keys, payload], outputs, filled=False)
    for guard in guards:
        guard.checked()
    if values:
        assert_same_bits(outputs[0], expected)
    if carry:
        assert_same_bits(outputs[1], expected_carried)


@pytest.mark.parametrize("dtype", KEY_TYPES)
def test_every_type_sorts_stably_in_both_directions(nvidia, dtype, small_tiles):
    for descending in (False, True):
        check_sort(nvidia, make_keys(1201, dtype), descending, "int64")


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_many_tiles_of_skewed_keys(nvidia, distribution, small_tiles):
    check_sort(nvidia, make_keys(15001, "float32", distribution))


def test_the_deepest_tiles():
    check_sort(MODELS["h100"], make_keys(30001, "float32"))


@pytest.mark.gpu
@pytest.mark.parametrize("carry", [None, "int64", "uint64"])
@pytest.mark.parametrize("dtype", ["uint8", "bfloat16", "float32", "int64"])
def test_rows_that_fill_a_gpu_take_its_largest_tiles(dtype, carry):
    check_sort("cuda", make_keys((3, 400_009), dtype), True, carry)


def test_rows_that_leave_out_different_passes(nvidia, small_tiles):
    check_sort(nvidia, make_keys((3, 2100), "uint32") & np.array([[0xFF00FF], [0xFFFFFFFF], [0xFF000000]], "uint32"))


@pytest.mark.parametrize("varying", [0, 0xFF00, 0xFF0000FF, 0xFFFFFF00])
@pytest.mark.parametrize("in_place", [False, True])
def test_any_number_of_passes_may_be_left_out(nvidia, varying, in_place, small_tiles):
    check_sort(nvidia, make_keys((2, 2100), "uint32") & varying | 0x5A, True, "uint16", in_place=in_place)


def test_places_where_all_keys_agree_cost_no_traffic(small_tiles):
    def bytes_written(keys):
        with counting() as traffic:
            check_sort(MODELS["h100"], keys)
        return traffic.bytes_written

    keys = make_keys(5000, "uint64")
    assert bytes_written(keys & 0xFFFF) < 0.4 * bytes_written(keys)


@pytest.mark.parametrize(
    ("shape", "dtype", "carry", "options"),
    [
        (1, "int16", None, {}),
        (21001, "uint16", None, {"in_place": True}),
        ((2, 4097), "int8", "uint64", {"in_place": True}),
        ((3, 2100), "float32", None, {"columns": True, "in_place": True}),
        ((2, 2, 2, 300), "bfloat16", "uint8", {"columns": True}),
        ((2, 2100), "float32", "int32", {"values": False}),
        (2100, "float64", "int64", {}),
    ],
)
def test_layouts_and_outputs(gpu, shape, dtype, carry, options):
    check_sort(gpu, make_keys(shape, dtype)[..., ::-1], True, carry, **options)


@pytest.mark.parametrize(("carry", "in_place"), [(None, True), ("int64", False), ("uint8", False)])
def test_wide_keys_take_the_shortcut_or_recover_from_it(nvidia, carry, in_place, monkeypatch, small_tiles):
    monkeypatch.setattr(radix, "SHORTCUT_KEYS", 0)
    keys = make_keys((4, 2500), "uint64", seed=2) * np.uint64(0x9E3779B97F4A7C15) + np.arange(2500, dtype="u8") ** 5
    keys[0, :64] = keys[0, :64] % 7  # the longest run that is finished, at the row's end
    keys[1, :65] = keys[1, :65] % 7  # one too long
    keys[2, :70] = 1 << 63  # long, but in order
    keys[3] %= 1 << 9
    check_sort(nvidia, keys.view("int64"), True, carry, in_place=in_place)


def test_the_shortcut_halves_the_traffic_of_random_wide_keys(monkeypatch, small_tiles):
    keys, written = np.random.default_rng(0).integers(0, 1 << 63, 5000), []
    for least in (0, 1 << 30):
        monkeypatch.setattr(radix, "SHORTCUT_KEYS", least)
        with counting() as traffic:
            check_sort(MODELS["h100"], keys)
        written.append(traffic.bytes_written)
    assert written[0] < 0.5 * written[1]


def test_eight_lanes_and_little_shared_memory():
    check_sort(MODELS["narrow"], make_keys(2100, "float16"), False, "int64")
    check_topk(MODELS["narrow"], make_keys(9000, "float16"), 100)


def test_rows_beyond_one_batch(nvidia, monkeypatch, small_tiles):
    monkeypatch.setattr(job, "BATCH_ROWS", 4)
    check_sort(nvidia, make_keys((3, 2, 2100), "int32"), False, "int64")


def test_positions_of_64_bits(gpu, monkeypatch):
    monkeypatch.setattr(job, "NARROW_LENGTH", 0)
    monkeypatch.setattr(addressing, "WIDE_LENGTH", 0)
    check_sort(gpu, make_keys(17000, "int16"), False, "int64")


@pytest.mark.parametrize("traits", [H100, PORTABLE], ids=["h100", "portable"])
@pytest.mark.parametrize("dtype", [dtypes.U8, dtypes.F16, dtypes.U32, dtypes.F64])
@pytest.mark.parametrize(("count", "length"), [(1, 1 << 28), (1, 3 << 30), (3, 1 << 26), (1 << 16, 40000)])
def test_scratch_is_within_a_copy_and_a_little(traits, dtype, count, length):
    rows, size = Rows(length, (count,)), count * length
    for step, stride in ((1, length), (count, 1)):
        keys, indices = (Strip(each, Address(slot), step, (stride,)) for slot, each in enumerate((dtype, S64)))
        for sort, allowed in (
            (Sort(rows, keys, values=keys), size * dtype.bytes),
            (Sort(rows, keys, indices=indices), 2 * size * (dtype.bytes + 8)),
        ):
            assert radix.plan_radix(job.Job(sort), traits).scratch_bytes <= 1.05 * allowed + (16 << 20)


@pytest.mark.parametrize("k", [50, 4096, 5000, 1 << 27])
def test_scratch_of_topk_is_within_two_copies_of_keys_and_indices(k):
    keys, values, indices = (
        Strip(dtype, Address(slot)) for slot, dtype in enumerate((dtypes.F32, dtypes.F32, dtypes.S32))
    )
    schedule = topk.plan_long_topk(TopK(Rows(1 << 28), keys, k, values, indices), H100)
    bytes_a_key = 1.05 * 2 * (4 + 4) if k > 4096 else 0.05 * 4  # candidates are a small part of the keys
    assert schedule.scratch_bytes <= bytes_a_key * (1 << 28) + (16 << 20)


def check_filling(device, keys, descending=False, misalignment=0, *, in_place=False):
    guard = Guarded(keys.shape, keys.dtype, misalignment)
    guard.array[...] = keys if in_place else guard.array
    values = strip(guard.array, 1)
    sort = Sort(rows_of(keys), values if in_place else strip(keys, 0), descending, values)
    schedule = filling.plan_filling(sort, traits_of(device))
    run_schedule(device, schedule, [keys], [guard.array], filled=not in_place)
    assert_sorted(guard.checked(), np.take_along_axis(keys, stable_order(keys, -1, descending), -1))
    return schedule


@pytest.mark.parametrize("dtype", [name for name in KEY_TYPES if numpy_type(name).itemsize == 1])
def test_bytes_are_counted_and_keep_their_bit_patterns(nvidia, dtype):
    check_filling(nvidia, placed(make_keys((3, 4099), dtype), 5), False, 9)
    check_filling(nvidia, make_keys((2, 4111), dtype, "few"), True, in_place=True)


@pytest.mark.parametrize("in_place", [False, True])
def test_the_spans_of_a_long_row_of_bytes_are_counted_together(gpu, in_place, monkeypatch):
    monkeypatch.setattr(filling, "LONE_LENGTH", 0)
    keys = make_keys((2, 2 * filling.SHORTEST_SPAN + 3), "float8_e4m3fn")
    assert len(check_filling(gpu, keys, True, 1, in_place=in_place).launches) > 1


def check_topk(device, keys, k, largest=True, *, is_sorted=True, lengths=None, index_dtype="int64"):
    guards = [Guarded((*keys.shape[:-1], k), dtype) for dtype in (keys.dtype, index_dtype)]
    values, indices = (guard.array for guard in guards)
    problem = TopK(rows_of(keys), strip(keys, 0), k, strip(values, 2), strip(indices, 3), largest, is_sorted)
    if lengths is not None:
        problem = problem._replace(lengths=strip(lengths[..., None], 1))
    schedule = topk.plan_long_topk(problem, traits_of(device))
    run_schedule(device, schedule, [keys, keys if lengths is None else lengths], [values, indices])
    found = [guard.checked() for guard in guards]
    expected = expected_topk(keys, k, -1, largest, None if lengths is None else np.maximum(lengths, 0))
    if not is_sorted:
        assert np.array_equal(found[1] < 0, expected[1] < 0)
        found, expected = (
            [np.take_along_axis(array, np.argsort(pair[1], -1), -1) for array in pair] for pair in (found, expected)
        )
    assert_same_bits(found[1], expected[1].astype(index_dtype))
    assert_same_bits(found[0], expected[0])
    return schedule


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_topk_of_skewed_keys_through_candidates(nvidia, distribution):
    assert len(check_topk(nvidia, make_keys(40001, "float32", distribution), 600).launches) > 1


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_a_few_of_a_vocabulary_take_one_launch_and_one_read(nvidia, distribution):
    keys = make_keys(70001, "float32", distribution)
    with counting() as traffic:
        schedule = check_topk(nvidia, keys, 50)
    assert (len(schedule.launches), schedule.scratch_bytes) == (1, 0)
    assert traffic.bytes_read < 1.2 * keys.nbytes


@pytest.mark.parametrize("dtype", KEY_TYPES)
def test_a_shortlist_of_every_type_in_misaligned_rows(nvidia, dtype):
    keys = make_keys((3, 4001), dtype)
    keys[1:] = keys[0][stable_order(keys[0])][np.random.default_rng(0).integers(0, [[1500], [3500]], (2, 4001))]
    for largest in (False, True):
        schedule = check_topk(nvidia, placed(keys, keys.itemsize), 20, largest)
        assert schedule.launches[0].spec.shortlists


def test_shortlists_of_several_stretches(gpu, monkeypatch):
    monkeypatch.setattr(topk, "LONE_SHORTLIST", 0)
    check_topk(gpu, make_keys(70001, "float16"), 33, lengths=np.array(69990))


def test_a_shortlist_that_overflows_drops_no_candidate(nvidia):
    """The best keys have the period of the threads, so a few threads have them all."""
    keys = np.random.default_rng(0).permutation(1 << 17).astype("float32")
    keys.reshape(8, 32, 4, 32, 4)[:, :9] += 1 << 18
    check_topk(nvidia, placed(keys), 320)


@pytest.mark.parametrize("dtype", KEY_TYPES)
def test_topk_of_every_type(nvidia, dtype):
    check_topk(nvidia, make_keys((2, 9001), dtype), 1500, dtype in KEY_TYPES[::2], index_dtype="int32")


@pytest.mark.parametrize(("k", "is_sorted"), [(1, True), (65, False), (300, True)])
def test_topk_with_lengths(gpu, k, is_sorted):
    lengths = np.array([[-5, 40], [36000, 1 << 30]], "int32")
    check_topk(gpu, make_keys((2, 2, 40001), "bfloat16")[..., ::-1], k, is_sorted=is_sorted, lengths=lengths)


@pytest.mark.parametrize("k", [4096, 4097, 9000])
def test_topk_of_any_size(nvidia, k):
    check_topk(nvidia, make_keys((3, 9000), "float16"), k, lengths=np.array([0, 4500, 9000]))


@pytest.mark.parametrize("deviations", [-3, 1000], ids=["too few", "too many"])
@pytest.mark.parametrize(("distribution", "k"), [("random", 700), ("few", 700), ("few", 5000)])
def test_a_misleading_sample_drops_no_candidate(deviations, distribution, k, monkeypatch):
    monkeypatch.setattr(bounds, "DEVIATIONS", deviations)
    check_topk(Interpreter("uncached", H100), make_keys(20001, "float32", distribution), k)


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_a_large_k_sorts_only_what_passes_a_sieve(gpu, dtype):
    check_topk(gpu, make_keys((3, 15001), dtype), 4500, lengths=np.array([3, 15001, 4600]), index_dtype="int32")


@pytest.mark.parametrize("is_sorted", [False, True])
@pytest.mark.parametrize("crowd", [spreading.FULLEST_BUCKET, spreading.FULLEST_BUCKET + 1, 500])
def test_winners_may_crowd_into_one_bucket(nvidia, crowd, is_sorted):
    """An outlier makes the buckets so wide that the k-th key shares one with all its crowd."""
    keys = np.arange(1000, dtype="int32")[::-1] + (1 << 30)
    keys[:crowd], keys[-1] = np.random.default_rng(0).permutation(crowd) + (1 << 29), 0
    for k in (2, 99):
        check_topk(nvidia, keys, k, False, is_sorted=is_sorted)


def test_positions_of_64_bits_in_topk_and_counts(nvidia, monkeypatch):
    monkeypatch.setattr(addressing, "WIDE_LENGTH", 0)
    keys = make_keys(14001, "float8_e5m2")
    check_filling(nvidia, keys)
    for k in (20, 4500):
        check_topk(nvidia, keys, k)


def test_topk_pitfalls(nvidia):
    check_topk(nvidia, np.random.default_rng(0).uniform(1, 1.245, (3, 16385)).astype("float32"), 2048)
    sparse = np.full(40000, -np.inf, "float32")
    sparse[[39999, 17]] = 1
    check_topk(nvidia, sparse, 4)


@settings(max_examples=12)
@given(st.data(), st.integers(1, 50000), st.sampled_from(DISTRIBUTIONS), st.booleans())
def test_topk_is_the_head_of_the_stable_order(data, length, distribution, largest):
    k = data.draw(st.integers(1, min(length, 3000)))
    check_topk(MODELS["h100"], make_keys(length, "float16", distribution, k), k, largest)
