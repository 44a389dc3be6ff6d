"""The rules that hold for every call: types, layouts, `out=`, the device, errors."""

import asyncio
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.lib.stride_tricks import as_strided
from numpy.testing import assert_array_equal
from support.layouts import logical, pack

import lanewise as lw

X = np.arange(24, dtype=np.float32).reshape(4, 6)
X.flags.writeable = False


def planned_device(*operands):
    return str(lw.plan(lw.reorder, *operands or (X,))).splitlines()[0].removeprefix("reorder on ")


def test_importing_lanewise_imports_no_framework_and_no_compiler():
    heavy = {"torch", "jax", "cupy", "dask", "pyopencl", "cuda", "llvmlite"}
    code = f"import sys, lanewise; sys.exit(str({heavy} & set(sys.modules)).replace('set()', '') or 0)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("dtype", ["u8", "uint8", np.uint8, np.dtype("u1")])
def test_a_type_has_many_names(dtype):
    assert lw.reorder(X, dtype=dtype).dtype == np.uint8


@pytest.mark.parametrize(
    ("op", "a", "b", "expected"),
    [
        ("add", "float16", "float32", "float32"),
        ("add", "uint8", "int8", "int16"),
        ("add", "int32", "float32", "float64"),
        ("add", "int64", "float32", "float64"),
        ("add", "float16", 2.5, "float16"),
        ("add", "uint8", 2, "uint8"),
        ("add", "int32", 2.5, "float64"),
        ("add", "int64", 2.5, "float64"),
        ("add", "bool", True, "bool"),
        ("add", "float16", np.float32(2), "float16"),
        ("add", "float32", np.float64(2), "float32"),
        ("div", "int32", "int32", "float64"),
        ("div", "int64", 2, "float64"),
        ("lt", "float32", "int8", "bool"),
    ],
)
def test_the_default_type_is_numpys(op, a, b, expected):
    a, b = X.astype(a), X.astype(b) if isinstance(b, str) else b
    with lw.use("interpreter"):
        assert lw.binary(op, a, b).dtype == lw.binary(op, b, a, scales=(0.5, X.astype("f8"))).dtype == expected


def test_the_default_layout_is_the_first_full_size_operands():
    columns = np.asfortranarray(X)
    assert lw.binary("add", X[0], columns).flags.f_contiguous
    assert lw.binary("add", np.broadcast_to(X[0], X.shape), columns).flags.f_contiguous
    assert lw.where(columns > 3, X, columns).flags.c_contiguous
    assert lw.eltwise("abs", pack(X, "aB4b")).layout == "aB4b"
    assert all(result.flags.c_contiguous for result in (lw.reorder(columns), lw.concat([columns, columns])))


def test_unscaled_integers_are_exact_and_then_saturate(device):
    x = np.array([(1 << 62) + 1, (1 << 63) - 1], np.int64)
    assert lw.binary("add", x, (1 << 40) + 1).tolist() == [(1 << 62) + (1 << 40) + 2, (1 << 63) - 1]
    assert lw.binary("lt", x, (1 << 63) + 5).all()
    assert lw.binary("add", np.array([7, 200], np.uint8), -100).tolist() == [0, 100]


def test_fp8_saturates_unless_told_not_to(device):
    x = np.array([464, 465, 3e10], np.float32)
    assert lw.reorder(x, dtype="f8_e4m3", scale=1).astype("f").tolist() == [448] * 3
    assert np.isnan(lw.concat([x], dtype=ml_dtypes.float8_e4m3fn, saturate=False).astype("f")).tolist() == [0, 1, 1]


def test_the_sigmoid_does_not_overflow(device):
    half, high, low = lw.eltwise("sigmoid", np.array([0, 10, -90], np.float32))
    assert half == 0.5 and abs(high - 0.9999546) < 1e-6 and 0 <= low <= 1e-38


def test_the_kernel_of_an_aligned_view_is_not_reused_for_a_shifted_one(device):
    x = np.linspace(-4, 4, 1025).astype(ml_dtypes.bfloat16)
    for view in (x[:1024], x[1:]):
        assert_array_equal(lw.eltwise("abs", view), abs(view))


def test_a_reversed_view_is_read_as_its_copy_would_be(device):
    x = np.arange(12.0).reshape(3, 4)[:, ::-1]
    assert_array_equal(lw.reorder(x), x.copy(), strict=True)


def test_padding_is_zeroed_whatever_it_held(device):
    x, out = (
        np.ones((1, 17, 9, 5), np.float32),
        lw.Tensor(np.full(900, np.nan, np.float32), (1, 17, 9, 5), "aBx4b", "f32"),
    )
    lw.reorder(pack(x, "aBcd16b"), scale=4, zero_point=1, out=out)
    assert (logical(lw.Tensor(out.data, out.shape, "aBcd4b", "f32")) == 1.25).all()


def test_an_empty_call_launches_nothing(device):
    x, before = np.zeros((0, 256), np.float32), lw.stats().launches
    assert lw.binary("mul", x[:, :128], x[:, 128:]).shape == (0, 128)
    assert lw.concat([x, x], 1).shape == (0, 512) and lw.stats().launches == before
    gated = lw.fuse(lambda gate, up: lw.math.silu(gate) * up)
    assert gated(x[:, :128], x[:, 128:]).shape == (0, 128) and lw.stats().launches == before
    assert_array_equal(lw.eltwise("abs", -X), X)


def test_a_numpy_scalar_is_an_array_of_rank_0_if_there_is_no_other():
    assert_array_equal(lw.eltwise("square", np.float32(3)), np.array(9, np.float32), strict=True)


def test_shifted_views_of_one_buffer_may_be_in_place_or_disjoint(device):
    x = X.copy()
    assert lw.permute(x, (0, 1), scale=0.5, post=[lw.post.sum()], out=x) is x
    lw.split(x[:2], [1, 1], out=[x[3:], x[2:3]])
    assert_array_equal(x, 4 * X[[0, 1, 1, 0]])


@pytest.mark.parametrize(
    "call",
    [
        lambda x: lw.binary("add", x, x.T, out=x),
        lambda x: lw.permute(x, (1, 0), out=x),
        lambda x: lw.reorder(x[::-1], out=x),
        lambda x: lw.binary("add", x, x[0], out=x),
        lambda x: lw.reorder(x, scale=x[:1, :1], out=x),
        lambda x: lw.reorder(x, out=x.view(np.int32)),
        lambda x: lw.reorder(x, out=lw.Tensor(x, x.shape, "aB2b", "f16")),
        lambda x: lw.concat([x[:2], x[2:].copy()], out=x),
        lambda x: lw.split(x.copy(), [2, 2], out=(x[:2], x[1:3])),
        lambda x: lw.split(np.ones((8, 4), "f"), [1] * 8, out=[x[row % 4 :][:1] for row in range(8)]),
        lambda x: lw.reorder(x.copy(), out=as_strided(x, (4, 4), (0, 4))),
        lambda x: lw.reorder(x.copy(), out=as_strided(x, (4, 4), (12, 4))),
        lambda x: lw.plan(lw.reorder, x[1:].copy(), out=x[1:])(x[:3]),
    ],
)
def test_any_other_overlap_is_an_error(call):
    x = X[:, :4].copy()
    with pytest.raises(lw.OverlapError):
        call(x)
    assert_array_equal(x, X[:, :4])


@given(st.lists(st.tuples(st.integers(0, 40), st.integers(-6, 6), st.integers(-6, 6)), min_size=2, max_size=2))
def test_overlap_is_decided_exactly(places):
    memory, cells = np.zeros(128, np.float32), np.arange(128, dtype=np.int32)
    x, out, read, written = (
        as_strided(base[40 + start :], (3, 4), (4 * rows, 4 * columns))
        for base in (memory, cells)
        for start, rows, columns in places
    )
    distinct = set(written.ravel())
    is_legal = len(distinct) == written.size and (places[0] == places[1] or not distinct & set(read.ravel()))
    with lw.use("interpreter"):
        if is_legal:
            lw.reorder(x, out=out)
        else:
            with pytest.raises(lw.OverlapError):
                lw.reorder(x, out=out)


MISTAKES = {
    ValueError: [
        lambda out: lw.reorder(X, "ba", out=out),
        lambda out: lw.reorder(X, dtype="f16", out=out),
        lambda out: lw.reorder(X[:2], out=out),
        lambda out: lw.reorder(X, out=X),
        lambda out: lw.reorder(X, post=[lw.post.sum()]),
        lambda out: lw.reorder(X, dtype="f4"),
        lambda out: lw.reorder(X, dtype="i8"),
        lambda out: lw.reorder(X, scale=X[0], out=out),
        lambda out: lw.reorder(X, scale=X[:3], out=out),
        lambda out: lw.reorder(X, scale=X[:0], out=out),
        lambda out: lw.reorder(X, compensation={"zp": [0]}, out=out),
        lambda out: lw.eltwise("relu", X, out=lw.empty((4, 6), "ab", "s8", compensation={"zp": [0]})),
        lambda out: lw.permute(X, (0, 0), out=out),
        lambda out: lw.permute(X, (0,), out=out),
        lambda out: lw.permute(X, (0, 2), out=out),
        lambda out: lw.concat([], out=out),
        lambda out: lw.concat([X, X.T]),
        lambda out: lw.concat([X, X[0]]),
        lambda out: lw.concat([X], 2, out=out),
        lambda out: lw.concat([X[0, 0, ...]]),
        lambda out: lw.concat([X], scales=[1, 2], out=out),
        lambda out: lw.concat([X], scales=[X], out=out),
        lambda out: lw.stack([X, X[:2]]),
        lambda out: lw.split(X, [1, 2]),
        lambda out: lw.split(X, [5, -1]),
        lambda out: lw.split(X, [2, 2], out=[out[:2]]),
        lambda out: lw.binary("plus", X, X, out=out),
        lambda out: lw.binary("add", X, X.T, out=out),
        lambda out: lw.binary("add", X[0], X[0], out=out),
        lambda out: lw.binary("add", X, X, scales=[1], out=out),
        lambda out: lw.binary("add", X[0], X[0], post=[lw.post.binary("mul", X)]),
        lambda out: lw.eltwise("nope", X, out=out),
        lambda out: lw.eltwise("tanh", X, alpha=2, out=out),
        lambda out: lw.eltwise("clip", X, alpha=2, beta=1, out=out),
        lambda out: lw.eltwise_backward("tanh", X, out=out),
        lambda out: lw.eltwise_backward("tanh", X, src=X, dst=X, out=out),
        lambda out: lw.eltwise_backward("gelu", X, dst=X, out=out),
        lambda out: lw.eltwise_backward("tanh_use_dst_for_bwd", X, src=X, out=out),
        lambda out: lw.eltwise("gelu_erf_use_dst_for_bwd", X, out=out),
        lambda out: lw.set_num_threads(0),
        lambda out: lw.use("tpu"),
    ],
    TypeError: [
        lambda out: lw.reorder([[1.0], []]),
        lambda out: lw.reorder(3.0),
        lambda out: lw.reorder(None),
        lambda out: lw.reorder("x"),
        lambda out: lw.reorder(X, 5),
        lambda out: lw.reorder(X, ["a", "b"]),
        lambda out: lw.reorder(X, dtype=3),
        lambda out: lw.reorder(X, dtype=str),
        lambda out: lw.reorder(X, dtype=np.floating),
        lambda out: lw.reorder(X, saturate="no", out=out),
        lambda out: lw.reorder(X, scale="2", out=out),
        lambda out: lw.reorder(X, scale=[None], out=out),
        lambda out: lw.reorder(X, post=["relu"], out=out),
        lambda out: lw.reorder(X, post=[X], out=out),
        lambda out: lw.reorder(X, out=[out]),
        lambda out: lw.reorder(X.astype(object), out=out),
        lambda out: lw.reorder(X.astype("M8[s]"), out=out),
        lambda out: lw.reorder(X.astype("U1")),
        lambda out: lw.reorder(np.ma.masked_less(X, 3), out=out),
        lambda out: lw.reorder(X.astype("c8"), out=out),
        lambda out: lw.reorder(X.astype("c16"), scale=2),
        lambda out: lw.concat([X.astype("c16"), X.astype("c8")]),
        lambda out: lw.permute(X, (1.0, 0.0)),
        lambda out: lw.permute(X, {1, 0}),
        lambda out: lw.permute(X, reversed(range(2))),
        lambda out: lw.reorder(np.float32(1), out=np.float32(2)),
        lambda out: lw.concat(X),
        lambda out: lw.concat([X, 1.0]),
        lambda out: lw.concat([X], "0"),
        lambda out: lw.concat(nested()),
        lambda out: lw.split(X, 2),
        lambda out: lw.binary("add", 1, 2),
        lambda out: lw.binary("add", X, 1j, out=out),
        lambda out: lw.binary("add", X, None, out=out),
        lambda out: lw.binary(np.add, X, X, out=out),
        lambda out: lw.binary("add", X, X, scales=2.0, out=out),
        lambda out: lw.eltwise("elu", X, alpha=X, out=out),
        lambda out: lw.plan(np.add, X, X),
    ],
}


def nested():
    endless = []
    endless.append(endless)
    return endless


@pytest.mark.parametrize(("error", "call"), [(error, call) for error, calls in MISTAKES.items() for call in calls])
def test_a_mistake_is_our_error_before_any_write(error, call):
    out = np.full_like(X, 7)
    with pytest.raises(error) as caught:
        call(out)
    assert isinstance(caught.value, lw.LanewiseError) and (out == 7).all()


def test_torchs_lazy_views_are_never_misread():
    torch = pytest.importorskip("torch")
    x = torch.full((3,), 1 + 2j)
    plan = lw.plan(lw.reorder, x)
    for _ in range(10):  # so that both have their shortcuts
        plan(), lw.reorder(x)
    assert lw.reorder(x.conj()).tolist() == plan(x.conj()).tolist() == [1 - 2j] * 3
    assert lw.reorder(x.conj().imag).tolist() == [-2] * 3
    with pytest.raises(lw.ArrayError, match="out: it is lazily conjugated"):
        lw.reorder(x, out=x.clone().conj())
    freed = x.clone()
    freed.untyped_storage().resize_(0)
    for call in (lambda: lw.reorder(freed), lambda: plan(freed), lambda: lw.reorder(torch._efficientzerotensor(3))):
        with pytest.raises(lw.ArrayError, match="not in memory"):
            call()
    with pytest.raises(lw.ArrayError, match="sparse"):
        lw.reorder(torch.eye(3).to_sparse())


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("earlier_calls", [0, 20])
def test_a_tensor_without_dense_memory_is_refused_however_often_the_call_was_made(earlier_calls):
    torch = pytest.importorskip("torch")
    x, flat = torch.ones(2, 8), torch.ones(1024)
    freed = flat[512:528].view(2, 8)
    flat.untyped_storage().resize_(0)
    plan = lw.plan(lw.binary, "add", x, x.clone())
    for call in (plan, lambda a, b: lw.binary("add", a, b)):
        for _ in range(earlier_calls):
            call(x, x.clone())
        for unfit, message in ((freed, "not in memory"), (torch.nested.nested_tensor([x[0], x[1]]), "nested")):
            for operands in ((x, unfit), (unfit, x)):
                with pytest.raises(lw.ArrayError, match=message):
                    call(*operands)


def test_the_device_is_chosen_by_use_and_else_by_the_environment(monkeypatch):
    monkeypatch.delenv("LANEWISE_DEVICE", raising=False)
    assert planned_device() == "cpu" and {"cpu", "interpreter"} <= set(lw.devices())
    monkeypatch.setenv("LANEWISE_DEVICE", "interpreter")
    assert planned_device() == "interpreter"
    with lw.use("cpu"):
        assert planned_device() == "cpu"
    monkeypatch.setenv("LANEWISE_DEVICE", "cuda:99")
    with pytest.raises(lw.DeviceError):
        lw.reorder(X)


def test_use_without_a_with_statement_warns():
    with pytest.warns(RuntimeWarning, match="does nothing alone"):
        lw.use("interpreter")


def test_an_operand_that_cannot_be_read_is_named():
    with pytest.raises(lw.ArrayError, match=r"^zero_point: .* not str"):
        lw.reorder(X, scale=2, zero_point="3")


def test_tasks_may_share_one_choice():
    choice = lw.use("interpreter")

    async def choose():
        with choice:
            await asyncio.sleep(0)
            inside = planned_device()
        return inside, planned_device()

    async def both():
        return await asyncio.gather(choose(), choose())

    assert asyncio.run(both()) == [("interpreter", planned_device())] * 2


def test_use_is_local_to_its_thread_and_its_task():
    async def choose(name):
        with lw.use(name):
            await asyncio.sleep(0)
            return planned_device()

    async def both():
        return await asyncio.gather(choose("interpreter"), choose("cpu"))

    assert asyncio.run(both()) == ["interpreter", "cpu"]
    with ThreadPoolExecutor(1) as pool:
        usual = pool.submit(planned_device).result()
        with lw.use("interpreter:cpu"):
            assert pool.submit(planned_device).result() == usual


@pytest.mark.parametrize("dtype", ["uint8", "int8", "uint16"])
def test_relu_straight_to_a_narrow_integer(device, dtype):
    x = np.linspace(-300, 300, 4099, dtype=np.float32)
    expected = np.rint(x).clip(0, np.iinfo(dtype).max).astype(dtype)
    np.testing.assert_array_equal(lw.eltwise("relu", x, dtype=dtype), expected)


def test_an_option_that_is_given_replaces_the_formats_even_at_its_default_value():
    by_column = lw.Format("int8_row", axis=0, scale_layout="col_major")
    assert lw.quantize(X, by_column).scales.shape == (1, 6)
    q = lw.quantize(X, by_column, axis=-1, scale_layout="row_major")
    assert q.format == lw.Format("int8_row") and q.scales.shape == (4, 1)
