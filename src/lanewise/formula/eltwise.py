"""oneDNN's eltwise algorithms: each function, its derivatives, and its parameters with torch's values as defaults."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable
from dataclasses import dataclass, field

from lanewise.core.errors import ArgumentError, ArrayError
from lanewise.formula import functions
from lanewise.formula.functions import GELU_TANH_TERMS, clamp, fma, sigmoid, where
from lanewise.formula.gradient import SLOPES, power_slope
from lanewise.formula.tracing import Term, Traced, apply

_Function = Callable[..., Term]  # of the data, and then the algorithm's parameters


@dataclass(frozen=True, eq=False)
class Algorithm:
    forward: Callable[..., Traced]
    slope: _Function | None  # from the source
    slope_from_destination: _Function | None = None
    defaults: tuple[float, ...] = ()  # alpha's, then beta's


@dataclass(frozen=True)
class Derivative:
    slope: _Function = field(repr=False)

    def backward(self, grad: Traced, data: Traced, *parameters: Traced) -> Traced:
        return grad * self.slope(data, *parameters)


def _primitive(operation: str, slope_from_destination: _Function | None = None) -> Algorithm:
    return Algorithm(
        lambda x: apply(operation, x), lambda x: SLOPES[operation](x, apply(operation, x)), slope_from_destination
    )


def _finite(x: Traced) -> Traced:
    """x where a gate's slope is not 0, and something finite elsewhere, so that their product is 0 there."""
    return clamp(x, -1000.0, 1000.0)


def _swish_slope(x: Traced, alpha: Traced) -> Traced:
    return fma(_finite(alpha * x), apply("sigmoid_slope", alpha * x), sigmoid(alpha * x))


def _mish_slope(x: Traced) -> Traced:
    return fma(_finite(x), apply("mish_gate_slope", x), apply("mish_gate", x))


def _gelu_tanh_slope(x: Traced) -> Traced:
    x = _finite(x)
    exponent = functions.gelu_tanh_exponent(x)
    inner = fma(x * x, 3 * GELU_TANH_TERMS[1], GELU_TANH_TERMS[0])
    return fma(x * inner, apply("sigmoid_slope", exponent), sigmoid(exponent))


def _hardsigmoid(x: Traced, alpha: Traced, beta: Traced) -> Traced:
    return clamp(_linear(x, alpha, beta), 0.0, 1.0)


def _linear(x: Traced, alpha: Traced, beta: Traced) -> Traced:
    return fma(alpha, x, beta)


def _hardsigmoid_slope(x: Traced, alpha: Traced, beta: Traced) -> Traced:
    # Rounded twice, so that with torch's alpha of 1/6 the corners stay at -3 and 3.
    u = alpha * x + beta
    return where((u > 0.0) & (u < 1.0), alpha, 0.0)


def _hardswish_slope(x: Traced, alpha: Traced, beta: Traced) -> Traced:
    u = alpha * x + beta
    return where(u <= 0.0, 0.0, where(u >= 1.0, 1.0, fma(alpha, x, u)))


def _between(x: Traced, low: Traced, high: Traced) -> Traced:
    return (low < x) & (x < high)


def _leaky_slope(x: Traced, alpha: Term = 0.0) -> Traced:
    return where(x > 0.0, 1.0, alpha)


def _with_alpha(alpha: float) -> Algorithm:
    return Algorithm(functions.leaky_relu, _leaky_slope, _leaky_slope, (alpha,))


# With no slope on its left, relu is exact on integers and takes minus infinity to 0.
_PLAIN_RELU = Algorithm(functions.relu, _leaky_slope, _leaky_slope)
_UNBOUNDED = (-math.inf, math.inf)

ALGORITHMS = {
    "abs": _primitive("absolute"),
    "clip": Algorithm(clamp, lambda x, low, high: (low < x) & (x <= high), None, _UNBOUNDED),
    "clip_v2": Algorithm(clamp, _between, _between, _UNBOUNDED),
    "elu": Algorithm(
        functions.elu,
        lambda x, alpha: where(x > 0.0, 1.0, alpha * functions.exp(x)),
        lambda y, alpha: where(y > 0.0, 1.0, y + alpha),
        (1.0,),
    ),
    "exp": _primitive("exp", lambda y: y),
    "gelu_erf": _primitive("gelu"),
    "gelu_tanh": Algorithm(lambda x: functions.gelu(x, "tanh"), _gelu_tanh_slope),
    "hardsigmoid": Algorithm(_hardsigmoid, _hardsigmoid_slope, None, (1 / 6, 0.5)),
    "hardswish": Algorithm(lambda x, *line: x * _hardsigmoid(x, *line), _hardswish_slope, None, (1 / 6, 0.5)),
    "linear": Algorithm(_linear, lambda x, alpha, beta: alpha, None, (1.0, 0.0)),
    "log": _primitive("log"),
    "logistic": _primitive("sigmoid", lambda y: y * (1.0 - y)),
    "mish": Algorithm(functions.mish, _mish_slope),
    "pow": Algorithm(
        lambda x, alpha, beta: alpha * x**beta, lambda x, alpha, beta: alpha * power_slope(x, beta), None, (1.0, 1.0)
    ),
    "relu": _with_alpha(0.0),
    "round": Algorithm(functions.round, None),
    "soft_relu": Algorithm(functions.softplus, lambda x, alpha: sigmoid(alpha * x), None, (1.0,)),
    "sqrt": _primitive("sqrt", lambda y: 0.5 / y),
    "square": Algorithm(functions.square, lambda x: x * 2.0),
    "swish": Algorithm(lambda x, alpha: x * sigmoid(alpha * x), _swish_slope, None, (1.0,)),
    "tanh": _primitive("tanh", lambda y: fma(-y, y, 1.0)),
}
ALIASES = {"sigmoid": "logistic", "silu": "swish", "gelu": "gelu_erf", "softplus": "soft_relu"}
_NAMED = {**ALGORITHMS, **{alias: ALGORITHMS[name] for alias, name in ALIASES.items()}, "leaky_relu": _with_alpha(0.01)}


def _parameters(name: str, defaults: tuple[float, ...], alpha: object, beta: object) -> tuple[float, ...]:
    values = []
    for position, (label, given) in enumerate((("alpha", alpha), ("beta", beta))):
        if given is not None and not isinstance(given, numbers.Real):
            raise ArrayError(f"{name}'s {label} must be a number, not {type(given).__name__}")
        if position >= len(defaults):
            if given:
                raise ArgumentError(f"{name} has no {label}, but one was given; leave it None or 0")
            continue
        try:
            values.append(defaults[position] if given is None else float(given))
        except OverflowError:
            raise ArgumentError(f"{name}'s {label} is beyond the range of float64") from None
        if math.isnan(values[-1]):
            raise ArgumentError(f"{name}'s {label} is NaN")
    return tuple(values)


def choose(name: str, alpha: float | None, beta: float | None) -> tuple[Algorithm, tuple[float, ...]]:
    """The algorithm, and the numbers that its functions take after the data."""
    algorithm = _NAMED.get(name) if isinstance(name, str) else None
    if algorithm is None:
        raise ArgumentError(f"unknown eltwise function {name!r:.40}; give one of: {' '.join(sorted(_NAMED))}")
    parameters = _parameters(name, algorithm.defaults, alpha, beta)
    if algorithm.forward is clamp and parameters[0] > parameters[1]:
        raise ArgumentError(f"{name} needs alpha <= beta, its lower and upper bound, but got {alpha} and {beta}")
    if algorithm.forward is functions.softplus and parameters[0] == 0:
        raise ArgumentError(f"{name} divides by alpha, which may be any number but 0; the default is 1")
    if algorithm.forward is functions.leaky_relu and parameters[0] == 0:
        return _PLAIN_RELU, ()
    return algorithm, parameters


def choose_backward(
    name: str, alpha: float | None, beta: float | None, from_destination: bool
) -> tuple[Derivative, tuple[float, ...]]:
    algorithm, parameters = choose(name, alpha, beta)
    if algorithm.slope is None:
        raise ArgumentError(f"{name} has no backward form")
    if not from_destination:
        return Derivative(algorithm.slope), parameters
    if algorithm.slope_from_destination is None:
        able = " ".join(sorted(other for other, entry in _NAMED.items() if entry.slope_from_destination))
        raise ArgumentError(f"{name}'s gradient needs src=; dst= is enough only for: {able}")
    if algorithm.forward in (functions.leaky_relu, functions.elu) and parameters[0] < 0:
        raise ArgumentError(f"{name}'s gradient from dst= needs alpha >= 0, not {alpha}; give src= instead")
    return Derivative(algorithm.slope_from_destination), parameters
