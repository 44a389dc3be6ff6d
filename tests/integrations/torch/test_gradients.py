"""Gradients against finite differences and against torch's own."""

import numpy as np
import pytest
from support.libraries import TORCH_DEVICES

import lanewise as lw

torch = pytest.importorskip("torch")
F = torch.nn.functional


@pytest.fixture(params=TORCH_DEVICES)
def leaf(request):
    generator = torch.Generator().manual_seed(0)

    def make(*shape, dtype=torch.float64):
        return torch.randn(shape, dtype=dtype, generator=generator).to(request.param).requires_grad_()

    return make


@lw.fuse
def gated(gate, up, shift):
    return lw.math.silu(gate) * up + shift, gate > up, gate - up


@lw.fuse
def rms_norm(x, weight):
    return x * lw.math.rsqrt(lw.math.row_mean(x * x) + 1e-6) * weight


def whole(values, like):
    return torch.tensor(values, device=like.device)


CASES = {
    "permute": (lambda x: lw.permute(x, (2, 0, -2)), [(2, 3, 4)]),
    "permute by a lone axis": (lambda x: lw.permute(x, 0), [(4,)]),
    "permute scaled": (lambda x, s: lw.permute(x, (1, 0), src_scale=s, zero_point=1), [(4, 3), (1, 2)]),
    "reorder": (lambda x, s, z: lw.reorder(x, "ba", scale=s, src_zero_point=z), [(3, 4), (3, 2), ()]),
    "concat": (lambda a, b: lw.concat([a, torch.ones_like(b), b, a], -1), [(2, 3), (2, 1)]),
    "concat scaled": (lambda a, b, s: lw.concat([a, b], scales=[0.5, s]), [(2, 3), (1, 3), (1, 1, 1)]),
    "concat post": (lambda a, b, w: lw.concat([a, b], post=[lw.post.prelu(w)]), [(2, 3), (1, 3), (3, 1)]),
    "stack": (lambda a, b: lw.stack([a, b], -1), [(2, 3), (2, 3)]),
    "split": (lambda x: lw.split(x, [1, 0, 2, 1], 1)[::2], [(2, 4)]),
    "binary": (lambda a, b: lw.binary("div", a, b, scales=(2, None)), [(2, 1, 3), (4, 1)]),
    "binary twice": (lambda a: lw.binary("mul", a, a), [(5,)]),
    "binary post": (
        lambda a, b, c: lw.binary("add", a, b, post=[lw.post.eltwise("tanh"), lw.post.binary("max", c)]),
        [(2, 3), (3,), (2, 3)],
    ),
    "where": (lambda a, b: lw.where(a > 0, a, b), [(2, 3), (3,)]),
    "eltwise": (lambda x: lw.eltwise("elu", x, alpha=0.3), [(7,)]),
    "eltwise_backward": (lambda grad, x: lw.eltwise_backward("gelu", grad, src=x), [(7,), (7,)]),
    "fuse": (lambda gate, up: gated(gate, shift=0.5, up=up)[::2], [(2, 3), (2, 1)]),
    "row statistics": (rms_norm, [(2, 5), (5,)]),
    "sort": (lambda x: lw.sort(x, 0, descending=True), [(5, 2)]),
    "segments": (lambda x: lw.sort(x, offsets=whole([1, 4, 6], x)), [(7,)]),
    "sort_with_indices": (lambda x: lw.sort_with_indices(x, index_dtype="int32")[0], [(2, 5)]),
    "sort_pairs": (lw.sort_pairs, [(2, 5), (2, 5)]),
    "topk": (lambda x: lw.topk(x, 2)[0], [(2, 5)]),
    "topk of short rows": (lambda x: lw.topk(x, 3, lengths=whole([1, 4], x))[0].clamp(min=-9), [(2, 5)]),
}


@pytest.mark.parametrize("name", CASES)
def test_gradients_match_finite_differences(leaf, name):
    function, shapes = CASES[name]
    assert torch.autograd.gradcheck(function, [leaf(*shape) for shape in shapes])


@pytest.mark.parametrize("name", ["binary", "eltwise", "fuse", "split", "topk"])
def test_second_gradients_match_finite_differences(leaf, name):
    function, shapes = CASES[name]
    assert torch.autograd.gradgradcheck(function, [leaf(*shape) for shape in shapes])


TORCH_FUNCTIONS = {
    **{name: getattr(torch, name) for name in ("abs", "exp", "log", "sqrt", "square", "tanh", "sigmoid")},
    **{name: getattr(F, name) for name in ("relu", "elu", "silu", "gelu", "mish", "softplus", "leaky_relu")},
    **{"hardsigmoid": F.hardsigmoid, "hardswish": F.hardswish, "gelu_tanh": lambda x: F.gelu(x, approximate="tanh")},
}


@pytest.mark.parametrize("name", TORCH_FUNCTIONS)
def test_default_parameters_give_torchs_function_and_gradient(leaf, name):
    x, grad = leaf(500, dtype=torch.float32), leaf(500, dtype=torch.float32).detach()
    x.data.mul_(3).abs_() if name in ("log", "sqrt") else x.data.mul_(3)[:1].zero_()
    ours, theirs = lw.eltwise(name, x), TORCH_FUNCTIONS[name](x)
    (expected,) = torch.autograd.grad(theirs, x, grad)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(torch.autograd.grad(ours, x, grad)[0], expected)
    torch.testing.assert_close(lw.eltwise_backward(name, grad, src=x.detach()), expected)


def test_a_gradient_has_its_tensors_type(leaf):
    x, bias = leaf(64, 8, dtype=torch.bfloat16), leaf(8, dtype=torch.float32)
    lw.binary("mul", lw.reorder(x, dtype="f16"), bias).sum().backward()
    torch.testing.assert_close(x.grad, bias.detach().half().bfloat16().expand(64, 8))
    torch.testing.assert_close(bias.grad, x.detach().half().float().sum(0))


def test_a_fused_backward_is_one_launch(leaf):
    gate, up = leaf(4, 8), leaf(4, 8)
    loss = gated(gate, up, 1.0)[0].sum()
    before = lw.stats().launches
    loss.backward()
    assert lw.stats().launches == before + 1


def test_a_move_keeps_no_tensor_for_its_backward(leaf):
    x = leaf(3, 4)
    hidden = x * 2
    moved = lw.concat([lw.permute(hidden, (1, 0)), lw.binary("add", hidden.T, 1)])
    hidden.zero_()
    moved.sum().backward()
    assert (x.grad == 4).all()


def test_integer_results_have_no_gradient(leaf):
    x = leaf(5)
    results = lw.argsort(x), lw.topk(x, 2)[1], lw.binary("gt", x, 0), lw.reorder(x, dtype="int8")
    assert not any(result.requires_grad for result in results)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: lw.reorder(x, "aB4b"),
        lambda x: lw.reorder(x, dtype="f4_e2m1"),
        lambda x: lw.reorder(x, out=torch.empty_like(x)),
        lambda x: lw.reorder(x.detach(), out=x),
        lambda x: lw.quantize(x, "fp8_row"),
        lambda x: gated(x, x, x, quantize=("fp8_row", None, None)),
        lambda x: lw.binary("add", np.ones(4), x),
        lambda x: lw.Tensor(x, (4,), "a", "f64"),
        lambda x: lw.plan(lw.reorder, x),
        lambda x: lw.plan(lw.reorder, x.detach())(x),
    ],
)
def test_a_gradient_is_never_dropped_silently(leaf, call):
    x = leaf(2, 4, dtype=torch.float32)
    with pytest.raises(lw.LanewiseError):
        call(x)
    if x.device.type == "cpu":
        with torch.no_grad():
            call(x)


def test_a_plan_made_without_gradients_does_not_drop_one_later(leaf):
    x = leaf(4)
    with torch.no_grad():
        plan = lw.plan(lw.reorder, x)
    with pytest.raises(lw.LanewiseError, match="gradient"):
        plan(x)


def test_a_new_tensor_may_be_like_one_that_needs_a_gradient(leaf):
    x = leaf(4)
    assert lw.empty((4,), "a", "f32", like=x).data.device == x.device


@pytest.mark.parametrize(
    "write",
    [
        lambda y: lw.eltwise("relu", y, out=y),
        lambda y: lw.plan(lw.reorder, torch.ones_like(y), out=y)(),
        lambda y: lw.reorder(torch.ones_like(y), out=lw.Tensor(y, (4,), "a", "f64")),
        lambda y: lw.split(y.repeat(2), [4, 4], out=[None, y]),
    ],
)
def test_a_write_to_out_is_seen_by_autograd(leaf, write):
    y = leaf(4).exp()
    write(y.detach())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()
