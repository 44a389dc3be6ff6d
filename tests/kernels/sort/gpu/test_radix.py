"""The GPU's radix sort, called directly so that short rows reach every path."""

import numpy as np
import pytest
from support.row_arrays import LONG_ROW_MODELS as MODELS
from support.row_arrays import row_array, rows_of
from support.schedules import Guarded, run_schedule, traits_of
from support.sorting import DISTRIBUTIONS, KEY_TYPES, assert_same_bits, make_keys, stable_order

from lanewise.blocks.rows import RowArray, Rows
from lanewise.core import dtypes
from lanewise.core.dtypes import S64
from lanewise.ir import Address
from lanewise.kernels.sort.gpu.radix import planner as radix
from lanewise.kernels.sort.gpu.radix import problem as radix_problem
from lanewise.kernels.sort.problem import Sort
from lanewise.targets.cuda.traits import H100
from lanewise.targets.interpreter import counting
from lanewise.targets.opencl.traits import PORTABLE


@pytest.fixture
def small_tiles(monkeypatch):
    """The interpreter's time goes by the keys that a thread holds."""
    monkeypatch.setattr(radix_problem, "TILES", dict.fromkeys(radix_problem.TILES, (256, 4, 2)))
    monkeypatch.setattr(radix_problem, "SMALL_TILE", (256, 4, 2))


def check_sort(device, keys, descending=False, carry=None, *, in_place=False, values=True, columns=False):
    """`carry` is a signed type for indices, or an unsigned one for a payload. `columns` makes outputs column-major."""
    order, payload = stable_order(keys, -1, descending), make_keys(keys.shape, carry or "uint8", seed=1)
    is_indexed = payload.dtype.kind == "i"
    expected = np.take_along_axis(keys, order, -1)
    expected_carried = order.astype(carry) if is_indexed else np.take_along_axis(payload, order, -1)
    guards = [Guarded(keys.shape[:: -1 if columns else 1], array.dtype) for array in (keys, payload)]
    outputs = [guard.array.T if columns else guard.array for guard in guards]
    targets = [row_array(array, slot) for slot, array in enumerate(outputs, 2)]
    sources = targets if in_place else [row_array(keys, 0), row_array(payload, 1)]
    if in_place:
        outputs[0][...], outputs[1][...] = keys, payload
    sort = Sort(rows_of(keys), sources[0], descending, targets[0] if values else None)
    if carry:
        sort = sort._replace(
            **{"indices": targets[1]} if is_indexed else {"payload": sources[1], "sorted_payload": targets[1]}
        )
    run_schedule(
        device,
        radix.plan_radix(radix_problem.RadixProblem(sort), traits_of(device)),
        [keys, payload],
        outputs,
        filled=False,
    )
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


def test_rows_beyond_one_batch(nvidia, monkeypatch, small_tiles):
    monkeypatch.setattr(radix_problem, "BATCH_ROWS", 4)
    check_sort(nvidia, make_keys((3, 2, 2100), "int32"), False, "int64")


def test_positions_of_64_bits(gpu, monkeypatch):
    monkeypatch.setattr(radix_problem, "NARROW_LENGTH", 0)
    monkeypatch.setattr("lanewise.blocks.rows.WIDE_LENGTH", 0)
    check_sort(gpu, make_keys(17000, "int16"), False, "int64")


@pytest.mark.parametrize("traits", [H100, PORTABLE], ids=["h100", "portable"])
@pytest.mark.parametrize("dtype", [dtypes.U8, dtypes.F16, dtypes.U32, dtypes.F64])
@pytest.mark.parametrize(("count", "length"), [(1, 1 << 28), (1, 3 << 30), (3, 1 << 26), (1 << 16, 40000)])
def test_scratch_is_within_a_copy_and_a_little(traits, dtype, count, length):
    rows, size = Rows(length, (count,)), count * length
    for step, stride in ((1, length), (count, 1)):
        keys, indices = (RowArray(each, Address(slot), step, (stride,)) for slot, each in enumerate((dtype, S64)))
        for sort, allowed in (
            (Sort(rows, keys, values=keys), size * dtype.bytes),
            (Sort(rows, keys, indices=indices), 2 * size * (dtype.bytes + 8)),
        ):
            assert radix.plan_radix(radix_problem.RadixProblem(sort), traits).scratch_bytes <= 1.05 * allowed + (
                16 << 20
            )
