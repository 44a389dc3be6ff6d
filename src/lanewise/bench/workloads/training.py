"""Norms (M3), bias and GELU (M4) and cross-entropy (M5) with their backward passes, and AdamW (M6)."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from math import prod
from typing import Any

import lanewise as lw
from lanewise.bench.steps import Function, forward_and_backward, is_near
from lanewise.bench.workload import Call, Case, Input, Rival, Sizes, with_cpu_twin

_EPS = 1e-6
_ADAMW = {"lr": 1e-2, "betas": (0.9, 0.99), "weight_decay": 0.1}


def _functional() -> Any:
    return import_module("torch.nn.functional")


def _liger(name: str, *arguments: Any) -> Any:
    return getattr(import_module("liger_kernel.ops"), f"Liger{name}Function").apply(*arguments)


@lw.fuse
def _rms_norm(x: Any, weight: Any) -> Any:
    return x * lw.math.rsqrt(lw.math.mean(x * x) + _EPS) * weight


@lw.fuse
def _layer_norm(x: Any, weight: Any, bias: Any) -> Any:
    centred = x - lw.math.mean(x)
    return centred * lw.math.rsqrt(lw.math.mean(centred * centred) + _EPS) * weight + bias


@lw.fuse
def _bias_and_gelu(x: Any, bias: Any) -> Any:
    return lw.math.gelu(x + bias)


def _layer(vectors: int, ours: Function, torchs: Function, ligers: Function | None = None) -> Callable[[Sizes], Case]:
    """Of rows, and so many parameters with an element for each column."""

    def build(n: Sizes) -> Case:
        x = Input((n.batch(16384), n(4096)), n.float_type())
        return forward_and_backward([x, *[Input(x.shape[1:], x.dtype)] * vectors], x, ours, torchs, 5, ligers)

    return build


def _rms_norms(ours: Function) -> Callable[[Sizes], Case]:
    return _layer(
        1,
        ours,
        lambda x, weight: _functional().rms_norm(x, weight.shape, weight, _EPS),
        lambda x, weight: _liger("RMSNorm", x, weight, _EPS, 0.0, "llama", False),
    )


def _layer_norms(ours: Function) -> Callable[[Sizes], Case]:
    return _layer(
        2,
        ours,
        lambda x, weight, bias: _functional().layer_norm(x, weight.shape, weight, bias, _EPS),
        lambda x, weight, bias: _liger("LayerNorm", x, weight, bias, _EPS),
    )


def _cross_entropy(n: Sizes) -> Case:
    rows, classes = n.batch(4096), n(128256)
    return forward_and_backward(
        [Input((rows, classes), n.float_type()), Input((rows,), "int64", lambda empty: empty.random_(0, classes))],
        None,
        lw.nn.cross_entropy,
        lambda logits, target: _functional().cross_entropy(logits.float(), target),
        3,
        lambda logits, target: _liger("CrossEntropy", logits, target, None)[0],
        graph=False,  # Liger waits for the device, and the kernels take longer than the host does
    )


def _optimizer(make: Function, grads: Sequence[Any]) -> Any:
    """Of parameters that start as their gradients do."""
    parameters = [grad.clone().requires_grad_() for grad in grads]
    for parameter, grad in zip(parameters, grads):
        parameter.grad = grad
    return make(parameters, **_ADAMW)


def _stepped(optimizer: Any) -> Any:
    optimizer.step()
    return optimizer


def _torchs_adamw(*grads: Any) -> Any:
    return _optimizer(partial(import_module("torch.optim").AdamW, fused=True), grads)


def _follows_torch(ours: Any, _: Any, *grads: Any) -> bool:
    theirs = _torchs_adamw(*grads)
    steps = int(next(iter(ours.state.values()))["step"])
    for _ in range(steps):
        theirs.step()
    pairs = zip(*[each.param_groups[0]["params"] for each in (ours, theirs)])
    return steps > 0 and all(is_near(own.detach() - own.grad, other.detach() - own.grad) for own, other in pairs)


def _adamw(n: Sizes) -> Case:
    """The parameters of a model like GPT-2. Its time is the slower of the host's and the device's."""
    width, layers = n(768), n.batch(48)
    shapes = [(width, width)] * 2 * layers + [(width, 4 * width)] * layers + [(width,)] * n.batch(200)
    shapes.append((n.batch(50257), width))
    return Case(
        [Input(shape) for shape in shapes],
        lambda *grads: Call(_stepped, _optimizer(lw.nn.AdamW, grads)),
        lambda *_: None,
        (),
        (Rival("torch", lambda *grads: _torchs_adamw(*grads).step),),
        check=_follows_torch,
        traffic=7 * 4 * sum(map(prod, shapes)),
        takes_out=False,
        is_planned=False,
    )


_gelus = _layer(1, _bias_and_gelu, lambda x, bias: _functional().gelu(x + bias))

WORKLOADS = [
    *with_cpu_twin("M3a", "RMSNorm and its gradients", _rms_norms(_rms_norm), 1.2, 1.05),
    *with_cpu_twin("M3b", "LayerNorm and its gradients", _layer_norms(_layer_norm), 1.2, 1.05),
    *with_cpu_twin("M3d", "nn.rms_norm and its gradients", _rms_norms(partial(lw.nn.rms_norm, eps=_EPS)), 1.2, 1.05),
    *with_cpu_twin(
        "M3e", "nn.layer_norm and its gradients", _layer_norms(partial(lw.nn.layer_norm, eps=_EPS)), 1.2, 1.05
    ),
    *with_cpu_twin("M4", "bias and GELU, and their gradients", _gelus, 1.2, 1.05),
    *with_cpu_twin("M5", "cross-entropy and its gradient", _cross_entropy, 1.15, 0.8),
    *with_cpu_twin("M6", "a step of AdamW", _adamw, 1.15, 1.03),
]
