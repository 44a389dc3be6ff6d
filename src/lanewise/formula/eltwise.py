"""oneDNN's eltwise algorithms as formulas, and their parameters, with torch's values as the defaults."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

import numpy as np

from lanewise.core.errors import ArgumentError, ArrayError
from lanewise.formula import functions
from lanewise.formula.functions import bound, fma, where
from lanewise.formula.gradient import gradient
from lanewise.formula.tracing import Traced, apply, trace

Function: TypeAlias = Callable[..., Traced]


@dataclass(frozen=True, eq=False)
class Algorithm:
    forward: Function  # of the data, and then the parameters
    defaults: tuple[float, ...] = ()  # alpha's, then beta's
    # Of the gradient, the forward result and the parameters. That from the source is derived, as autograd's is.
    from_destination: Function | None = None
    is_closed: bool = False  # whole parameters and integers give integers

    @cached_property
    def from_source(self) -> Function:
        formula = gradient(trace(self.forward, 1 + len(self.defaults)), (0,))
        return lambda grad, *arguments: formula(*arguments, grad)[0]


def _clip(low: float | None, high: float | None, passes_at_high: bool) -> Algorithm:
    """A bound that is None is no parameter, so that a missing one puts no infinity beside integers."""

    def forward(x: Traced, *bounds: Traced) -> Traced:
        x = x if low is None else bound("maximum", x, bounds[0], "second")
        return x if high is None else bound("minimum", x, bounds[-1], "first" if passes_at_high else "second")

    defaults = tuple([each for each in (low, high) if each is not None])
    # A result lies strictly between the bounds just where its source does.
    return Algorithm(forward, defaults, None if passes_at_high else Algorithm(forward, defaults).from_source, True)


_CLIPS = {
    (name, low is not None, high is not None): _clip(low, high, name == "clip")
    for name in ("clip", "clip_v2")
    for low in (-math.inf, None)
    for high in (math.inf, None)
}


def _leaky_relu(alpha: float) -> Algorithm:
    return Algorithm(functions.leaky_relu, (alpha,), lambda grad, y, alpha: where(y > 0, grad, grad * alpha), True)


# With no slope on its left, relu takes minus infinity to 0.
_PLAIN_RELU = Algorithm(functions.relu, (), lambda grad, y: where(y > 0, grad, 0.0))

ALGORITHMS = {
    "abs": Algorithm(functions.abs),
    "clip": _CLIPS["clip", True, True],
    "clip_v2": _CLIPS["clip_v2", True, True],
    "elu": Algorithm(functions.elu, (1.0,), lambda grad, y, alpha: where(y > 0.0, grad, grad * (y + alpha))),
    "exp": Algorithm(functions.exp, (), lambda grad, y: grad * y),
    "gelu_erf": Algorithm(functions.gelu),
    "gelu_tanh": Algorithm(lambda x: functions.gelu(x, "tanh")),
    "hardsigmoid": Algorithm(lambda *given: apply("hardsigmoid", *given), (1 / 6, 0.5)),
    "hardswish": Algorithm(lambda *given: apply("hardswish", *given), (1 / 6, 0.5)),
    "linear": Algorithm(lambda x, alpha, beta: fma(alpha, x, beta), (1.0, 0.0), is_closed=True),
    "log": Algorithm(functions.log),
    "logistic": Algorithm(functions.sigmoid, (), lambda grad, y: grad * (y * (1.0 - y))),
    "mish": Algorithm(functions.mish),
    "pow": Algorithm(lambda x, alpha, beta: alpha * x**beta, (1.0, 1.0), is_closed=True),
    "relu": _leaky_relu(0.0),
    "round": Algorithm(functions.round),
    "soft_relu": Algorithm(functions.softplus, (1.0,)),
    "sqrt": Algorithm(functions.sqrt, (), lambda grad, y: grad * (0.5 / y)),
    "square": Algorithm(functions.square),
    "swish": Algorithm(lambda x, alpha: apply("swish", x, alpha), (1.0,)),
    "tanh": Algorithm(functions.tanh, (), lambda grad, y: grad * fma(-y, y, 1.0)),
}
ALIASES = {"sigmoid": "logistic", "silu": "swish", "gelu": "gelu_erf", "softplus": "soft_relu"}
_NAMED = {**ALGORITHMS, **{alias: ALGORITHMS[name] for alias, name in ALIASES.items()}, "leaky_relu": _leaky_relu(0.01)}


def whole_if_possible(number: object) -> object:
    """A whole float as an integer, with which steps on integers stay exact."""
    is_whole = isinstance(number, (float, np.floating)) and float(number).is_integer() and abs(float(number)) < 2.0**63
    return int(number) if is_whole else number  # type: ignore[call-overload]


def _parameter(name: str, label: str, given: object, default: float | None) -> float | None:
    if given is not None and not isinstance(given, numbers.Real):
        raise ArrayError(f"{name}'s {label} must be a number, not {type(given).__name__}")
    if default is None and given:
        raise ArgumentError(f"{name} has no {label}, but one was given; leave it None or 0")
    if default is None or given is None:
        return default
    try:
        if math.isnan(given):
            raise ArgumentError(f"{name}'s {label} is NaN")
    except OverflowError:
        raise ArgumentError(f"{name}'s {label} is beyond the range of float64") from None
    return int(given) if isinstance(given, numbers.Integral) else float(given)


def choose(name: str, alpha: float | None, beta: float | None) -> tuple[Algorithm, tuple[float, ...]]:
    """The algorithm, and the numbers that its functions take after the data."""
    algorithm = _NAMED.get(name) if isinstance(name, str) else None
    if algorithm is None:
        raise ArgumentError(f"unknown eltwise function {name!r:.40}; give one of: {' '.join(sorted(_NAMED))}")
    found = map(_parameter, (name, name), ("alpha", "beta"), (alpha, beta), (*algorithm.defaults, None, None))
    parameters = [each for each in found if each is not None]
    if name in ("clip", "clip_v2"):
        low, high = parameters
        if low > high:
            raise ArgumentError(f"{name} needs alpha <= beta, its lower and upper bound, but got {alpha} and {beta}")
        algorithm = _CLIPS[name, low > -math.inf, high < math.inf]
        parameters = [low] * (low > -math.inf) + [high] * (high < math.inf)
    if algorithm.forward is functions.softplus and parameters[0] == 0:
        raise ArgumentError(f"{name} divides by alpha, which may be any number but 0; the default is 1")
    if algorithm.forward is functions.leaky_relu and parameters[0] == 0:
        return _PLAIN_RELU, ()
    is_closed = algorithm.is_closed and not (name == "pow" and parameters[1] < 0)
    return algorithm, tuple(map(whole_if_possible if is_closed else float, parameters))  # type: ignore[arg-type]


def choose_backward(
    name: str, alpha: float | None, beta: float | None, from_destination: bool
) -> tuple[Function, tuple[float, ...]]:
    """A function of the gradient, the data and the numbers; and those numbers."""
    algorithm, parameters = choose(name, alpha, beta)
    if name == "round":
        raise ArgumentError(f"{name} has no backward form")
    if not from_destination:
        return algorithm.from_source, parameters
    if algorithm.from_destination is None:
        able = " ".join(sorted(other for other, entry in _NAMED.items() if entry.from_destination))
        raise ArgumentError(f"{name}'s gradient needs src=; dst= is enough only for: {able}")
    if algorithm.forward in (functions.leaky_relu, functions.elu) and parameters[0] < 0:
        raise ArgumentError(f"{name}'s gradient from dst= needs alpha >= 0, not {alpha}; give src= instead")
    return algorithm.from_destination, parameters
