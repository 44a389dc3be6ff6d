"""Every way to a derivative gives the same one, and what was not chosen adds nothing to it."""

import numpy as np
import pytest

import lanewise as lw
from lanewise.formula.eltwise import ALGORITHMS
from lanewise.formula.gradient import gradient
from lanewise.formula.text import from_text, to_text
from lanewise.formula.tracing import trace

torch = pytest.importorskip("torch")
m, F = lw.math, torch.nn.functional

EDGES = [-np.inf, -1e30, -200, -89, -3, -1, -0.5, -0.0, 0, 1e-30, 0.5, 1, 2, 3, 6, 89, 200, 1e30, np.inf, np.nan]
PARAMETERS = {"clip": (-1, 2), "clip_v2": (-1, 2), "pow": (0.5, 3), "linear": (2, 1), "relu": (0.25, None)}
IN_MATH = {
    **{name: getattr(m, name) for name in "abs elu exp hardsigmoid hardswish log mish sqrt square tanh".split()},  # noqa: SIM905
    "clip_v2": lambda x: m.hardtanh(x, -1, 2),
    "gelu_erf": m.gelu,
    "gelu_tanh": lambda x: m.gelu(x, "tanh"),
    "logistic": m.sigmoid,
    "relu": lambda x: m.leaky_relu(x, 0.25),
    "soft_relu": lambda x: m.softplus(x, 1.0),
    "swish": m.silu,
}


def gradients(function, *tensors, grad=None):
    leaves = [tensor.clone().requires_grad_() for tensor in tensors]
    result = function(*leaves)
    return torch.autograd.grad(result, leaves, torch.ones_like(result) if grad is None else grad)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("name", sorted(set(ALGORITHMS) - {"round"}))
def test_autograd_post_ops_and_eltwise_backward_agree_at_every_edge(name, dtype):
    alpha, beta = PARAMETERS.get(name, (None, None))
    x, grad = (
        torch.tensor(EDGES * 2, dtype=dtype),
        torch.tensor([1.5, np.inf], dtype=dtype).repeat_interleave(len(EDGES)),
    )
    ways = [
        lambda x: lw.eltwise(name, x, alpha=alpha, beta=beta),
        lambda x: lw.reorder(x, post=[lw.post.eltwise(name, alpha, beta)]),
        *([lw.fuse(lambda x: IN_MATH[name](x))] if name in IN_MATH else []),
        *([lambda x: lw.reorder(x, post=[lw.post.prelu(0.25)])] if name == "relu" else []),
    ]
    with lw.use("interpreter:cpu"):
        expected = lw.eltwise_backward(name, grad, src=x, alpha=alpha, beta=beta)
        for way in ways:
            torch.testing.assert_close(gradients(way, x, grad=grad)[0], expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("name", "points", "slopes"),
    [
        ("elu", [89, np.inf, -np.inf], [1, 1, 0]),
        ("hardswish", [-3, 3], [0, 1]),
        ("hardsigmoid", [-3, 3], [0, 0]),
        ("clip", [-1, 2], [0, 1]),
        *[(name, [-np.inf, np.inf], [0, 1]) for name in ("swish", "mish", "gelu_tanh", "soft_relu")],
    ],
)
def test_slopes_at_corners_and_far_out(name, points, slopes):
    alpha, beta = PARAMETERS.get(name, (None, None))
    (found,) = gradients(lambda x: lw.eltwise(name, x, alpha=alpha, beta=beta), torch.tensor(points).float())
    assert found.tolist() == slopes


@pytest.mark.parametrize(
    ("function", "slopes"),
    [
        (lambda x: m.where(x > 0, m.sqrt(x), x), [1, 1, 0.25]),
        (lambda x: m.where(x <= 0, 2 * x, m.where(x > 9, m.log(x - 9), m.log(x))), [2, 2, 0.25]),
        (lambda x: m.where(x > 0, root := m.sqrt(x), 0) + m.where(x > 1, root, 0), [0, 0, 0.5]),
        (lambda x: m.maximum(m.sqrt(abs(x)), 1), [-1 / 6, 0, 0.25]),
        (lambda x: m.sqrt(m.relu(x)), [0, 0, 0.25]),
        (lambda x: m.clamp(1 / x, -1, 1), [-1 / 81, 0, -1 / 16]),
    ],
)
def test_a_branch_not_taken_adds_nothing(function, slopes):
    (found,) = gradients(lw.fuse(function), torch.tensor([-9.0, 0.0, 4.0]))
    assert found.tolist() == pytest.approx(slopes)


def test_a_result_not_used_adds_nothing():
    pair = lw.fuse(lambda x: (x * 2, m.sqrt(x)))
    assert gradients(lambda x: pair(x)[0], torch.tensor([-9.0, 0.0]))[0].tolist() == [2, 2]


def test_a_row_that_is_not_chosen_has_no_gradient_whatever_it_holds():
    x, keep = torch.tensor([[3.0, 4.0], [np.nan, np.inf]]), torch.tensor([[True], [False]])
    length = lw.fuse(lambda x, keep: m.where(keep, m.sqrt(m.row_sum(x * x)), 0))
    torch.testing.assert_close(gradients(lambda x: length(x, keep), x)[0], torch.tensor([[1.2, 1.6], [0, 0]]))


def test_a_long_chain_of_choices_has_a_gradient_of_its_own_size():
    def chain(math, x, weight):
        for _ in range(100):
            x = math.relu(x * weight)
        return x

    x, weight = torch.tensor([2.0, -1, 3]), torch.tensor([1.01, 1, -1])
    found = gradients(lw.fuse(lambda *given: chain(m, *given)), x, weight)
    torch.testing.assert_close(found, gradients(lambda *given: chain(torch, *given), x, weight), rtol=1e-4, atol=0)


def test_a_branch_under_many_choices_adds_nothing():
    def nested(x):
        value = m.sqrt(x)
        for bound in range(5, 10):
            value = m.where(x < bound, value, x * bound)
        return m.where(x > 0, value, x)

    assert gradients(lw.fuse(nested), torch.tensor([-9.0, 0, 4, 5, 7.5, 20]))[0].tolist() == [1, 1, 0.25, 5, 7, 9]


@pytest.mark.parametrize("name", "tan asin acos atan sinh cosh erfinv atan2 hypot logaddexp".split())  # noqa: SIM905
def test_second_derivatives_of_angles_and_lengths_are_torchs(name):
    x, y = torch.tensor([[-0.9, -0.2, 0, 0.3, 0.75], [0.4, -3, -1, 0.3, 0]], dtype=torch.float64)
    given = (x, y) if name in ("atan2", "hypot", "logaddexp") else (x,)

    def hessian(function):
        return torch.autograd.functional.hessian(lambda *leaves: function(*leaves).sum(), given)

    with lw.use("interpreter:cpu"):
        torch.testing.assert_close(hessian(lw.fuse(getattr(m, name))), hessian(getattr(torch, name)))


@pytest.mark.parametrize(("name", "point", "slope"), [("hypot", 0, 0), ("atan2", 0, 0), ("logaddexp", -np.inf, 0.5)])
def test_slopes_where_a_quotient_would_be_nan(name, point, slope):
    x = torch.tensor([point]).float()
    assert [each.item() for each in gradients(lw.fuse(getattr(m, name)), x, x)] == [slope, slope]


def test_a_gradient_under_many_choices_can_be_stored():
    def nested(x):
        value = m.sqrt(x)
        for bound in range(3):
            value = m.where(x > bound, value, 0)
        return value * x

    derived = gradient(trace(nested, 1), (0,))
    assert "and" in repr(derived) and from_text(to_text(derived)) == derived
