"""Post-ops: further steps on an operation's value `v`, in the same pass and before its one rounding.

    lw.binary("add", x, bias, post=[lw.post.eltwise("relu"), lw.post.binary("mul", gain)])

Their operands are numbers, or arrays that broadcast to the result's shape. They never change the result's default type.
"""

from __future__ import annotations

from typing import Any

from lanewise.ops.post import PostOp

__all__ = ["PostOp", "binary", "eltwise", "prelu", "sum", "where"]


def sum(scale: float = 1.0) -> PostOp:
    """`v + scale * out`, with what `out=` held before the call. Exact for integers and a whole scale."""
    return PostOp("sum", scale)


def eltwise(name: str, alpha: float | None = None, beta: float | None = None) -> PostOp:
    """`lw.eltwise(name, v, alpha=alpha, beta=beta)`."""
    return PostOp("eltwise", name, alpha, beta)


def prelu(weights: Any) -> PostOp:
    """`v` where it is positive, else `weights * v`."""
    return PostOp("prelu", weights)


def binary(op: str, other: Any) -> PostOp:
    """`lw.binary(op, v, other)`."""
    return PostOp("binary", op, other)


def where(cond: Any, other: Any) -> PostOp:
    """`v` where `cond` is not zero, else `other`."""
    return PostOp("where", cond, other)
