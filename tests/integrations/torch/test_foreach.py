"""`foreach` on torch's tensors: gradients, compilation and graphs."""

import pytest
from support.libraries import TORCH_DEVICES

import lanewise as lw
from lanewise.runtime import call

torch = pytest.importorskip("torch")
on_each_place = pytest.mark.parametrize("place", TORCH_DEVICES)

SHAPES = [(3, 5), (), (0,), (1031,), (2, 3, 4)]


def formula(x, y, a):
    return x * y + a, x - y * a


fused = lw.fuse(formula)


def draw(place, requires_grad=False):
    return [torch.randint(-9, 10, shape).float().to(place).requires_grad_(requires_grad) for shape in SHAPES]


def reference(xs, ys, a):
    return tuple(map(list, zip(*[formula(x, y, a) for x, y in zip(xs, ys)])))


@on_each_place
@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_results_and_gradients_are_torchs(place, backend):
    def ours(xs, ys, a):
        return fused.foreach(xs, ys, a)

    function = torch.compile(ours, backend=backend, fullgraph=True) if backend else ours
    xs, ys, a = draw(place, True), draw(place), torch.tensor(2.0, device=place, requires_grad=True)
    found, expected = function(xs, ys, a), reference(xs, ys, a)
    assert list(map(type, found)) == [list, list]
    torch.testing.assert_close(found, expected)
    losses = [sum((first * second).sum() for first, second in zip(*results)) for results in (found, expected)]
    torch.testing.assert_close(*[torch.autograd.grad(loss, [*xs, a]) for loss in losses])
    with torch.no_grad():
        torch.testing.assert_close(function(xs, ys, a), expected)


@on_each_place
@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_a_backward_pass_shares_launches_and_can_be_differentiated(place, backend):
    def ours(xs, ys, a):
        return fused.foreach(xs, ys, a)

    function = torch.compile(ours, backend=backend, fullgraph=True) if backend else ours
    xs, ys, a, weights = draw(place, True), draw(place, True), torch.tensor(2.0, device=place), draw(place)
    before, found = lw.stats().launches, []
    for products, differences in function(xs, ys, a), reference(xs, ys, a):
        outputs = [*products[:4], *differences[2:4]]  # so position 4 has no gradient, and others have one or two
        grads = torch.autograd.grad(outputs, xs[:4] + ys[:4], [*weights[:4], *weights[2:4]], create_graph=not backend)
        found.append(grads)
    assert lw.stats().launches - before <= 3
    torch.testing.assert_close(*found)
    if not backend:
        torch.testing.assert_close(*[torch.autograd.grad(sum(x.sum() for x in each[:4]), ys[:4]) for each in found])


@on_each_place
def test_a_compiled_call_writes_in_place_with_one_launch(place):
    step = torch.compile(lambda xs, ys: fused.foreach(xs, ys, 0.5, out=(xs, ys)), backend="aot_eager", fullgraph=True)
    xs, ys = draw(place), draw(place)
    expected, before = reference(xs, ys, 0.5), lw.stats().launches
    torch.testing.assert_close(step(xs, ys), expected)
    torch.testing.assert_close((xs, ys), expected)
    assert lw.stats().launches == before + 1


@on_each_place
def test_new_tensors_take_the_shortcut_and_changed_ones_do_not(place, monkeypatch):
    xs, ys = draw(place), draw(place)
    fused.foreach(xs, ys, 1.0, out=(xs, ys))
    with monkeypatch.context() as patch:
        patch.setattr(call, "read_operands", None)
        ys = draw(place)
        expected, version = reference(xs, ys, 2.0), xs[0]._version
        torch.testing.assert_close(fused.foreach(xs, ys, 2.0, out=(xs, ys)), expected)
        assert xs[0]._version > version
    ys[0] = ys[0].T.contiguous().T
    expected = reference(xs, ys, 2.0)
    torch.testing.assert_close(fused.foreach(xs, ys, 2.0, out=(xs, ys)), expected)
    ys[-1].requires_grad_()
    with pytest.raises(lw.ArgumentError, match="out= cannot be differentiated"):
        fused.foreach(xs, ys, 2.0, out=(xs, ys))
    torch.testing.assert_close((xs, ys), expected)


@pytest.mark.gpu
def test_a_graph_replays_a_reduction_and_an_update():
    xs, totals = draw("cuda"), torch.empty(len(SHAPES), device="cuda")
    step = lw.fuse(lambda x: (x + 1, lw.math.sum(x, None)))
    lw.warmup(step.foreach, xs, out=(xs, totals))
    expected, graph = [x + 2 for x in xs], torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step.foreach(xs, out=(xs, totals))
    graph.replay()
    graph.replay()
    torch.testing.assert_close((xs, totals), (expected, torch.stack([(x - 1).sum() for x in expected])))
