"""A call that keeps coming takes a shortcut. No other call may take it by mistake, and it gives the same results."""

import sys
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
from support.libraries import NAMES, open_library

import lanewise as lw
from lanewise.runtime import call
from lanewise.runtime.prepared import Prepared
from lanewise.targets.interpreter import counting

VALUES = np.arange(18, -19, -1, dtype=np.float32)
blend = lw.fuse(lambda a, b: a * 0.5 + b)

# The calls of a family share an operation, its options and the first shape, by which shortcuts are found.
FAMILIES = {
    "binary": [
        lambda v: lw.binary("add", v.x, v.y),
        lambda v: lw.binary("add", v.x, v.x),
        lambda v: lw.binary("add", v.x, v.y.T),
        lambda v: lw.binary("add", v.x, v.shifted),
        lambda v: lw.binary("add", v.x, v.y[0]),
        lambda v: lw.binary("add", v.whole, 3),
        lambda v: lw.binary("add", v.whole, 4),
        lambda v: lw.binary("add", v.whole, 1 << 20),
        lambda v: lw.binary("add", v.whole, 0.5),
        lambda v: lw.binary("add", v.x, None),
        lambda v: lw.binary("add", v.x, v.y, scales=(2.0, None)),
        lambda v: lw.binary("add", v.x, v.y, post=[lw.post.eltwise("relu")]),
        lambda v: lw.binary("add", v.x, v.y, post=[lw.post.eltwise("abs")]),
        lambda v: lw.binary("add", v.x, v.y, post=[lw.post.binary("mul", v.x)]),
        lambda v: lw.binary("add", v.x, lw.Tensor(v.y, (6, 6), "ab", "f32")),
        lambda v: lw.binary("add", v.x, lw.Tensor(v.y, (6, 6), "ba", "f32")),
    ],
    "out": [
        lambda v: blend(v.shifted, v.x),
        lambda v: blend(v.shifted, v.x, out=v.y),
        lambda v: blend(v.shifted, v.x, out=v.x),
        lambda v: blend(v.shifted, v.x, out=v.x[:]),
        lambda v: blend(v.shifted, v.x, out=v.unshifted),
    ],
    "sort": [
        lambda v: lw.sort_with_indices(v.x),
        lambda v: lw.sort_with_indices(v.x, out=(v.y, v.whole)),
        lambda v: lw.sort_with_indices(v.x, out=(v.x[:], v.whole)),
        lambda v: lw.sort_with_indices(v.x, out=(None, v.whole)),
        lambda v: lw.sort_with_indices(v.x, out=(v.y, v.whole, v.y)),
    ],
    "quantize": [
        lambda v: lw.dequantize(lw.quantize(v.x, "int8_row")),
        lambda v: lw.dequantize(lw.quantize(v.x, "int8_row", out=lw.quantize(v.y, "int8_row"))),
        lambda v: lw.dequantize(lw.quantize(v.x, "int4_g128")),
    ],
}


@pytest.fixture(params=[name for name in NAMES if name.values[0].startswith(("numpy", "torch", "cupy"))])
def library(request):
    return open_library(request.param)


def outcome(make_call, library):
    """The results and what became of all arrays, or the error."""
    flat = library.put(VALUES)
    x, y, whole = (
        library.put(array.reshape(6, 6)) for array in (VALUES[1:], 3 * VALUES[:36], np.arange(36, dtype="i"))
    )
    views = {"shifted": flat[1:].reshape(6, 6), "unshifted": flat[:36].reshape(6, 6)}
    try:
        results = make_call(SimpleNamespace(x=x, y=y, whole=whole, **views))
    except lw.LanewiseError as error:
        return str(error)
    arrays = map(library.get, [*(results if isinstance(results, tuple) else [results]), flat, x, y, whole])
    return [(array.dtype, array.strides, array.tolist()) for array in arrays]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_call_gives_the_same_whichever_came_before(library, family, monkeypatch):
    calls = FAMILIES[family]
    call._cache.clear()
    monkeypatch.setattr(call, "SHORTCUT_FROM_CALL", 1 << 30)
    expected = [outcome(each, library) for each in calls]
    for earlier, its_outcome in zip(calls, expected):
        call._cache.clear()
        with monkeypatch.context() as patch:
            patch.setattr(call, "SHORTCUT_FROM_CALL", 1)
            outcome(earlier, library)
            patch.delattr(Prepared, "run")  # so that only a shortcut can make the call
            assert outcome(earlier, library) == its_outcome
        assert [outcome(each, library) for each in calls] == expected


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("out", "complaint"),
    [
        (lambda memory: read_only(memory[64:100].reshape(6, 6)), "read-only"),
        (lambda memory: np.ma.array(memory[64:100].reshape(6, 6)), "masked"),
        (lambda memory: memory[64:100].reshape(6, 6).view(">f4"), "swapped"),
        (lambda memory: memory[64:100].reshape(6, 6).view("i4"), "made for"),
        (lambda memory: memory[64:100].reshape(6, 6, 1), "made for"),
        (lambda memory: memory[64:94].reshape(5, 6), "made for"),
        (lambda memory: memory[64:100].reshape(6, 6).T, "made for"),
        (lambda memory: memory[:36].reshape(6, 6), "overlaps"),
        (lambda memory: memory[60:96].reshape(6, 6), "overlaps"),
        (lambda memory: 1.0, "made for"),
    ],
)
def test_a_plan_with_a_shortcut_still_checks_its_out(out, complaint):
    memory = np.arange(100, dtype=np.float32)
    x = memory[28:64].reshape(6, 6)
    plan = lw.plan(lw.eltwise, "square", x, out=memory[64:].reshape(6, 6))
    plan()
    before = memory.copy()
    with pytest.raises(lw.LanewiseError, match=complaint):
        plan(x, out=out(memory))
    np.testing.assert_array_equal(memory, before)


def test_a_shortcut_keeps_no_reference_to_what_it_is_given():
    x, out, number = np.ones(5, np.float32), np.ones(5, np.float32), float("2.5")
    plan, counts = lw.plan(lw.binary, "add", x, number, out=out), []
    for _ in range(2):
        for _ in range(100):
            plan(x, number, out=out)
        counts.append([sys.getrefcount(each) for each in (x, out, number)])
    assert counts[0] == counts[1] and out.tolist() == [3.5] * 5


def test_a_shortcut_follows_the_device():
    for _ in range(call.SHORTCUT_FROM_CALL):
        lw.reorder(VALUES)
    with lw.use("interpreter"), counting() as traffic:
        lw.reorder(VALUES)
    assert traffic.bytes_written == VALUES.nbytes


@pytest.mark.parametrize("mode", ["no_grad", "inference_mode", None])
def test_a_shortcut_loses_no_gradient_and_bumps_versions(mode):
    torch = pytest.importorskip("torch")
    x, out = torch.ones(5, requires_grad=mode is not None), torch.ones(5)
    with getattr(torch, mode)() if mode else nullcontext():
        for _ in range(20):
            lw.eltwise("square", x), lw.eltwise("square", x, out=out)
    assert out._version == 20
    lw.eltwise("square", x.requires_grad_()).sum().backward()
    assert x.grad.tolist() == [2] * 5
