"""AdamW and gradient clipping against torch's."""

import copy
import math

import pytest
from support.libraries import TORCH_DEVICES

import lanewise as lw

torch = pytest.importorskip("torch")
on_each_place = pytest.mark.parametrize("place", TORCH_DEVICES)

SHAPES = [(33, 70), (), (5,), (2, 3, 4, 5), (4100,)]


def twins(place, dtype=torch.float32):
    """Two equal lists of parameters, of which one is channels-last."""
    torch.manual_seed(0)
    values = [torch.randn(shape, dtype=dtype).to(place) for shape in SHAPES]
    values[3] = values[3].contiguous(memory_format=torch.channels_last)
    return [[torch.nn.Parameter(value.clone()) for value in values] for _ in range(2)]


def give_gradients(*models, skipped=None):
    for at, weights in enumerate(zip(*models)):
        grad = torch.randn_like(weights[0])
        for weight in weights:
            weight.grad = None if at == skipped else grad.clone()


def train(optimizers, models, steps=4):
    for step in range(steps):
        give_gradients(*models, skipped=step)
        for optimizer in optimizers:
            optimizer.step()


def assert_same_state(ours, theirs, **tolerances):
    torch.testing.assert_close(
        *[[group["params"] for group in each.param_groups] for each in (ours, theirs)], **tolerances
    )
    torch.testing.assert_close(ours.state_dict()["state"], theirs.state_dict()["state"], **tolerances)


@on_each_place
@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float32, {}),
        (torch.float32, {"amsgrad": True, "maximize": True, "betas": (0.0, 0.5), "weight_decay": 0.3, "eps": 0.01}),
        (torch.float64, {}),
        (torch.complex64, {}),
        (torch.bfloat16, {"fused": True}),  # torch's other kernels round after every operation
    ],
)
def test_adamw_follows_torchs(place, dtype, options):
    models = twins(place, dtype)
    optimizers = [kind(model, lr=0.1, **options) for kind, model in zip((lw.nn.AdamW, torch.optim.AdamW), models)]
    train(optimizers, models)
    tight = {torch.float64: 1e-13, torch.bfloat16: 2e-2}.get(dtype, 1e-6)
    assert_same_state(*optimizers, rtol=tight, atol=tight)


@on_each_place
def test_groups_and_schedules_share_two_launches_and_compile_nothing(place):
    models = twins(place)
    ours, theirs = optimizers = [
        kind([{"params": model[:2], "weight_decay": 0}, {"params": model[2:], "lr": 1, "betas": (0.5, 0.9)}], lr=0.1)
        for kind, model in zip((lw.nn.AdamW, torch.optim.AdamW), models)
    ]
    schedules = [torch.optim.lr_scheduler.LambdaLR(each, lambda step: step / 10) for each in optimizers]
    for step in range(5):
        give_gradients(*models)
        before = lw.stats()
        assert ours.step(torch.is_grad_enabled) is True
        assert step == 0 or lw.stats() == before._replace(launches=before.launches + 2)
        for each in theirs, *schedules:
            each.step()
    assert_same_state(ours, theirs)


@on_each_place
def test_a_state_dict_loads_both_ways(place):
    models = twins(place)
    optimizers = lw.nn.AdamW(models[0], lr=0.1, amsgrad=True), torch.optim.AdamW(models[1], lr=0.1, amsgrad=True)
    train(optimizers, models, 2)
    swapped = lw.nn.AdamW(models[1]), torch.optim.AdamW(models[0])
    for optimizer, source in zip(swapped, optimizers[::-1]):
        optimizer.load_state_dict(copy.deepcopy(source.state_dict()))
    train(swapped, models)
    assert_same_state(*swapped)
    assert swapped[0].state_dict()["param_groups"] == swapped[1].state_dict()["param_groups"]
    assert_same_state(copy.deepcopy(swapped[0]), swapped[1])


@on_each_place
def test_a_grad_scaler_unscales_and_skips(place):
    models = twins(place)
    optimizers = lw.nn.AdamW(models[0], lr=torch.tensor(0.1, device=place)), torch.optim.AdamW(models[1], lr=0.1)
    for optimizer, model in zip(optimizers, models):
        scaler = torch.amp.GradScaler(place)
        for factor in math.inf, 1.0, math.nan, 2.0:
            optimizer.zero_grad()
            scaler.scale(sum((weight**3).sum() for weight in model[1:]) + factor * model[0].sum()).backward()
            scaler.step(optimizer)
            scaler.update()
    assert_same_state(*optimizers)
    torch.testing.assert_close(*[[weight.grad for weight in model] for model in models])


def test_what_adamw_cannot_do_is_refused_before_any_write():
    model, untouched = twins("cpu")
    give_gradients(model)
    with pytest.raises(lw.ArgumentError, match="differentiable"):
        lw.nn.AdamW(model, differentiable=True).step()
    model[-1].grad = model[-1].grad.to_sparse()
    with pytest.raises(lw.ArrayError, match="sparse"):
        lw.nn.AdamW(model).step()
    assert all(map(torch.equal, model, untouched))


@on_each_place
@pytest.mark.parametrize(
    ("dtype", "order", "most"),
    [
        *[(torch.float32, order, 0.5) for order in (2, 1, 0, 3.5, -1, "inf", -math.inf)],
        *[(dtype, 2, 0.5) for dtype in (torch.float64, torch.bfloat16, torch.complex64)],
        (torch.float32, 2, 1e6),
    ],
)
def test_clipping_follows_torchs(place, dtype, order, most):
    ours, theirs = models = twins(place, dtype)
    give_gradients(*models, skipped=2)
    norms = lw.nn.clip_grad_norm_(iter(ours), most, order), torch.nn.utils.clip_grad_norm_(theirs, most, order)
    torch.testing.assert_close(*norms)
    torch.testing.assert_close(*[[weight.grad for weight in model] for model in models])


def test_clipping_nothing_or_a_norm_that_is_not_finite():
    model, _ = twins("cpu")
    assert lw.nn.clip_grad_norm_(model, 1.0) == 0
    give_gradients(model)
    model[2].grad[0] = math.nan
    with pytest.raises(RuntimeError, match="non-finite"):
        lw.nn.clip_grad_norm_(model, 1.0, error_if_nonfinite=True)
    assert model[0].grad.isfinite().all()
    assert lw.nn.clip_grad_norm_(model[2], 1.0, "inf").isnan() and model[2].grad.isnan().all()


@pytest.mark.gpu
def test_a_step_waits_for_nothing_and_can_be_captured():
    models = twins("cuda")
    rate = torch.tensor(0.1, device="cuda")
    ours, theirs = lw.nn.AdamW(models[0], lr=rate, capturable=True), torch.optim.AdamW(models[1], lr=rate, fused=True)
    give_gradients(*models)

    def step(model, optimizer, clip):
        clip(model, 1.0)
        optimizer.step()

    torch.cuda.set_sync_debug_mode("error")
    try:
        step(models[0], ours, lw.nn.clip_grad_norm_)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step(models[0], ours, lw.nn.clip_grad_norm_)
    for _ in range(3):
        step(models[1], theirs, torch.nn.utils.clip_grad_norm_)
        rate /= 2
        graph.replay()
    step(models[1], theirs, torch.nn.utils.clip_grad_norm_)
    assert_same_state(ours, theirs)


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_tied_parameters_are_updated_in_turn_as_in_torch():
    def trained(optimizer_class, clip):
        torch.manual_seed(0)
        wide, tied, last, empty = (torch.nn.Parameter(torch.randn(size)) for size in (3, 4, 5, 0))
        wide.data = wide.data.double()
        weights = [wide, empty, empty, tied, last, tied, torch.nn.Parameter(last.data)]
        optimizer = optimizer_class(weights, lr=0.1, foreach=False)
        for _ in range(3):
            for weight in weights:
                weight.grad = torch.randn_like(weight)
            norm = clip(weights, 1.0, foreach=False)
            optimizer.step()
        return weights, norm, [(weight.grad, optimizer.state[weight]) for weight in weights]

    expected = trained(torch.optim.AdamW, torch.nn.utils.clip_grad_norm_)
    torch.testing.assert_close(trained(lw.nn.AdamW, lw.nn.clip_grad_norm_), expected, rtol=1e-5, atol=1e-6)


def test_each_parameter_keeps_its_own_count_of_steps():
    weights = [torch.nn.Parameter(torch.ones(2)) for _ in range(3)]
    optimizer = lw.nn.AdamW(weights)
    for chosen in ((0, 1), (0, 1), (1,), (0, 1, 2), (0, 1)):
        for at, weight in enumerate(weights):
            weight.grad = torch.ones(2) if at in chosen else None
        optimizer.step()
    optimizer.state[weights[0]]["step"].zero_()
    optimizer.state[weights[1]]["step"] = torch.tensor(9.0)
    optimizer.step()
    assert [optimizer.state[weight]["step"].item() for weight in weights] == [1, 10, 1]
