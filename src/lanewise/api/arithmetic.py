"""Elementwise arithmetic."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from lanewise.api.dispatch import operation
from lanewise.api.quantization import formats_for
from lanewise.core.errors import ArgumentError
from lanewise.core.layout import Layout
from lanewise.formula.eltwise import choose_backward
from lanewise.ops import arithmetic
from lanewise.ops.job import Call
from lanewise.ops.post import PostOp, eltwise_stage, plain_name


@operation
def binary(
    op: str,
    a: Any,
    b: Any,
    *,
    scales: Sequence[Any] | None = None,
    post: Sequence[PostOp] = (),
    layout: Layout | str | None = None,
    dtype: Any = None,
    saturate: bool = True,
    quantize: Any = None,
    out: Any = None,
) -> Call:
    """`post(op(scales[0] * a, scales[1] * b))`, where `op` is one of: add sub mul div min max ge gt le lt eq ne.

    `a`, `b` and the scales are arrays or numbers, and broadcast as in NumPy. By default the result has the layout of
    the first full-size operand, and the type to which the operands' library promotes `a` and `b`.
    """
    formats = None if quantize is None else formats_for(quantize, out)
    return arithmetic.binary(op, layout, dtype, saturate, formats, a, b, scales, post, out)


@operation
def where(
    cond: Any,
    a: Any,
    b: Any,
    *,
    scales: Sequence[Any] | None = None,
    post: Sequence[PostOp] = (),
    layout: Layout | str | None = None,
    dtype: Any = None,
    saturate: bool = True,
    quantize: Any = None,
    out: Any = None,
) -> Call:
    """`a` where `cond` is not zero, else `b`. The keywords are `binary`'s, and the result follows `a` and `b`."""
    formats = None if quantize is None else formats_for(quantize, out)
    return arithmetic.where(layout, dtype, saturate, formats, a, b, cond, scales, post, out)


@operation
def eltwise(
    name: str,
    x: Any,
    *,
    alpha: float | None = None,
    beta: float | None = None,
    post: Sequence[PostOp] = (),
    layout: Layout | str | None = None,
    dtype: Any = None,
    saturate: bool = True,
    quantize: Any = None,
    out: Any = None,
) -> Call:
    """A named function of each element. Default parameters give torch's function.

    By default the result has `x`'s layout and type, but integers give floats where the function is not whole-valued.

    The names are oneDNN's: abs clip clip_v2 elu exp gelu_erf gelu_tanh hardsigmoid hardswish linear log logistic mish
    pow relu round soft_relu sqrt square swish tanh; and torch's sigmoid silu gelu softplus leaky_relu.
    """
    stage, parameters = eltwise_stage(name, alpha, beta)
    formats = None if quantize is None else formats_for(quantize, out)
    return arithmetic.eltwise(stage, layout, dtype, saturate, formats, x, parameters, post, out)


@operation
def eltwise_backward(
    name: str,
    grad: Any,
    *,
    src: Any = None,
    dst: Any = None,
    alpha: float | None = None,
    beta: float | None = None,
    layout: Layout | str | None = None,
    dtype: Any = None,
    saturate: bool = True,
    out: Any = None,
) -> Call:
    """`grad` times the derivative of `eltwise(name)`, which is found from its input `src` or its result `dst`."""
    if (src is None) == (dst is None):
        raise ArgumentError("eltwise_backward needs either src=, the forward input, or dst=, the forward result")
    if dst is None and plain_name(name) is not name:
        raise ArgumentError(f"{name} needs dst=; with src=, call it {plain_name(name)}")
    derivative, parameters = choose_backward(plain_name(name), alpha, beta, src is None)
    return arithmetic.eltwise_backward(derivative, layout, dtype, saturate, grad, src, dst, parameters, out)
