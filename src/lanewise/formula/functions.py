"""The functions of traced values."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable

from lanewise.core.errors import ArgumentError
from lanewise.formula.tracing import INNER, Term, Traced, apply, as_traced


def bound(operation: str, x: Term, limit: Term, tie: str) -> Traced:
    """A minimum or maximum. `tie` names the operand that gets the whole gradient where they are equal, as in torch."""
    return Traced(operation, (as_traced(x), as_traced(limit)), tie)


def _is_less(a: Term, b: Term) -> Traced:
    """A comparison inside a function. It is made in the type that the function works in, not in that of its sides."""
    return Traced("less", (as_traced(a), as_traced(b)), INNER)


def where(condition: Term, a: Term, b: Term) -> Traced:
    """`a` where the condition is not zero, else `b`."""
    return apply("where", condition, a, b)


def maximum(a: Term, b: Term) -> Traced:
    """The larger; NaN if either is."""
    return apply("maximum", a, b)


def minimum(a: Term, b: Term) -> Traced:
    """The smaller; NaN if either is."""
    return apply("minimum", a, b)


def clamp(x: Term, min: Term | None = None, max: Term | None = None) -> Traced:
    """x, held between whichever bounds are given."""
    x = as_traced(x)
    x = x if min is None else bound("maximum", x, min, "first")
    return x if max is None else bound("minimum", x, max, "first")


def copysign(magnitude: Term, sign: Term) -> Traced:
    """One value's magnitude with another's sign."""
    return apply("copysign", magnitude, sign)


def fma(a: Term, b: Term, c: Term) -> Traced:
    """`a * b + c`, rounded once. Lanewise never makes this of `a * b + c` by itself."""
    return apply("fma", a, b, c)


def lerp(start: Term, end: Term, weight: Term) -> Traced:
    """`start + weight * (end - start)`, measured from the nearer end, so that a weight of 0 or 1 gives that end."""
    weight, distance = as_traced(weight) * 1.0, as_traced(end) - start
    return where(_is_less(abs(weight), 0.5), fma(weight, distance, start), fma(weight - 1.0, distance, end))


def pow(base: Term, exponent: Term) -> Traced:
    """`base ** exponent`."""
    return as_traced(base) ** exponent


def sign(x: Term) -> Traced:
    """-1, 0 or 1; NaN of NaN."""
    x = as_traced(x)
    return where(_is_less(0, x), 1, where(_is_less(x, 0), -1, trunc(x)))


def square(x: Term) -> Traced:
    """`x * x`."""
    return as_traced(x) * x


def abs(x: Term) -> Traced:
    """The magnitude."""
    return apply("absolute", x)


def reciprocal(x: Term) -> Traced:
    """`1 / x`."""
    return 1.0 / as_traced(x)


def round(x: Term) -> Traced:
    """The nearest whole number; ties go to the even one."""
    return apply("round", x)


def floor(x: Term) -> Traced:
    """The whole number below."""
    return apply("floor", x)


def ceil(x: Term) -> Traced:
    """The whole number above."""
    return apply("ceil", x)


def trunc(x: Term) -> Traced:
    """The whole number towards zero."""
    return apply("trunc", x)


def isnan(x: Term) -> Traced:
    """Whether x is NaN."""
    return as_traced(x) != x


def isinf(x: Term) -> Traced:
    """Whether x is an infinity."""
    return abs(x) == math.inf


def isfinite(x: Term) -> Traced:
    """Whether x is neither an infinity nor NaN."""
    return abs(x) < math.inf


def sqrt(x: Term) -> Traced:
    """The square root, correctly rounded."""
    return apply("sqrt", x)


def rsqrt(x: Term) -> Traced:
    """`1 / sqrt(x)`."""
    return apply("rsqrt", x)


def exp(x: Term) -> Traced:
    """e to the power of x."""
    return apply("exp", x)


def exp2(x: Term) -> Traced:
    """2 to the power of x."""
    return apply("exp2", x)


def expm1(x: Term) -> Traced:
    """`exp(x) - 1`, accurate near 0."""
    return apply("expm1", x)


def log(x: Term) -> Traced:
    """The natural logarithm."""
    return apply("log", x)


def log2(x: Term) -> Traced:
    """The logarithm to base 2."""
    return apply("log2", x)


def log10(x: Term) -> Traced:
    """The logarithm to base 10."""
    return apply("log10", x)


def log1p(x: Term) -> Traced:
    """`log(1 + x)`, accurate near 0."""
    return apply("log1p", x)


def logaddexp(a: Term, b: Term) -> Traced:
    """`log(exp(a) + exp(b))`, which does not overflow on the way."""
    return apply("logaddexp", a, b)


def sin(x: Term) -> Traced:
    """The sine of an angle in radians."""
    return apply("sin", x)


def cos(x: Term) -> Traced:
    """The cosine of an angle in radians."""
    return apply("cos", x)


def tan(x: Term) -> Traced:
    """The tangent of an angle in radians."""
    return apply("tan", x)


def asin(x: Term) -> Traced:
    """The angle from -pi / 2 to pi / 2 whose sine is x."""
    return apply("asin", x)


def acos(x: Term) -> Traced:
    """The angle from 0 to pi whose cosine is x."""
    return apply("acos", x)


def atan(x: Term) -> Traced:
    """The angle from -pi / 2 to pi / 2 whose tangent is x."""
    return apply("atan", x)


def atan2(y: Term, x: Term) -> Traced:
    """The angle of the point (x, y), from -pi to pi."""
    return apply("atan2", y, x)


def hypot(a: Term, b: Term) -> Traced:
    """`sqrt(a * a + b * b)`, which does not overflow or underflow on the way."""
    return apply("hypot", a, b)


def sinh(x: Term) -> Traced:
    """The hyperbolic sine."""
    return apply("sinh", x)


def cosh(x: Term) -> Traced:
    """The hyperbolic cosine."""
    return apply("cosh", x)


def tanh(x: Term) -> Traced:
    """The hyperbolic tangent."""
    return apply("tanh", x)


def erf(x: Term) -> Traced:
    """The error function."""
    return apply("erf", x)


def erfc(x: Term) -> Traced:
    """`1 - erf(x)`, accurate where it is small."""
    return apply("erfc", x)


def erfinv(x: Term) -> Traced:
    """The inverse of `erf`."""
    return apply("erfinv", x)


def sigmoid(x: Term) -> Traced:
    """`1 / (1 + exp(-x))`."""
    return apply("sigmoid", x)


def logsigmoid(x: Term) -> Traced:
    """`log(sigmoid(x))`."""
    return -softplus(-as_traced(x))


def silu(x: Term) -> Traced:
    """`x * sigmoid(x)`."""
    return apply("swish", x)


def mish(x: Term) -> Traced:
    """`x * tanh(softplus(x))`."""
    return apply("mish", x)


def relu(x: Term) -> Traced:
    """x, or 0 where x is negative."""
    return bound("maximum", x, 0, "second")


def relu6(x: Term) -> Traced:
    """x, held between 0 and 6."""
    return hardtanh(x, 0, 6)


def hardsigmoid(x: Term) -> Traced:
    """`clamp(x / 6 + 1 / 2, 0, 1)`."""
    return apply("hardsigmoid", x, 1 / 6, 0.5)


def hardswish(x: Term) -> Traced:
    """`x * hardsigmoid(x)`."""
    return apply("hardswish", x, 1 / 6, 0.5)


def detach(x: Term) -> Traced:
    """x itself, but no gradient passes through it."""
    return apply("detach", x)


def hardtanh(x: Term, min_val: Term = -1, max_val: Term = 1) -> Traced:
    """As `clamp`, but with no gradient at the bounds."""
    return bound("minimum", bound("maximum", x, min_val, "second"), max_val, "second")


def leaky_relu(x: Term, negative_slope: Term = 0.01) -> Traced:
    """x, or `negative_slope * x` where x is negative."""
    x = as_traced(x)
    return where(_is_less(0, x), x, x * negative_slope)


def elu(x: Term, alpha: Term = 1.0) -> Traced:
    """x, or `alpha * (exp(x) - 1)` where x is negative."""
    x = as_traced(x)
    return where(_is_less(0, x), x, expm1(x) * alpha)


def softplus(x: Term, beta: Term | None = None) -> Traced:
    """`log(1 + exp(beta * x)) / beta`, where beta is 1 unless given."""
    if beta is None:
        return apply("softplus", x)
    scaled = as_traced(x) * beta
    return where(_is_less(40, scaled), x, softplus(scaled) * reciprocal(beta))


def gelu(x: Term, approximate: str = "none") -> Traced:
    """x times the normal distribution function, or with `approximate="tanh"` its usual approximation."""
    if approximate not in ("none", "tanh"):
        raise ArgumentError(f"gelu's approximate is 'none' or 'tanh', not {approximate!r}")
    return apply("gelu" if approximate == "none" else "gelu_tanh", x)


BINARY: dict[str, Callable[[Traced, Traced], Traced]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "min": minimum,
    "max": maximum,
    **{name: getattr(operator, name) for name in ("ge", "gt", "le", "lt", "eq", "ne")},
}
