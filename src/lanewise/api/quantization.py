"""Quantisation with scales that the kernel finds."""

from __future__ import annotations

from numbers import Real
from typing import Any

from lanewise.api.dispatch import operation
from lanewise.core.checks import flag, integer
from lanewise.core.errors import ArgumentError, LimitError
from lanewise.ops import quantizing
from lanewise.ops.formats import Format, Quantized, as_format, merged
from lanewise.ops.job import Call
from lanewise.ops.results import ALWAYS_SATURATES

MAX_COPIES = 16
_LEAST_SCALE, _MOST_SCALE = 2.0**-126, 2.0**127


class _Default(int):
    """An axis that the caller did not name, and so yields to the format's."""


_LAST = _Default(-1)


@operation
def quantize(
    x: Any,
    format: str | Format | tuple[str | Format, ...] | list[str | Format],
    *,
    axis: int = _LAST,
    scale_layout: str | None = None,
    rule: str | None = None,
    tensor_scale: Any = None,
    saturate: bool = True,
    out: Any = None,
) -> Call:
    """`x` as an `lw.Quantized`: narrow elements, and a scale for each group of them, from one reading of `x`.

    `format` is an `lw.Format` or one of: fp8_tensor fp8_row fp8_1x128 fp8_128x128 int8_row int4_g128 mxfp8 mxfp4 nvfp4.
    Groups lie along `axis`, and the last may be short. `scale_layout` is row_major (the default), col_major, tma,
    cublas, packed_e8m0 or swizzled_128x4, and `rule` names the scale's formula; both, and `axis`, replace the format's
    own if they are given. A tuple of formats gives a tuple of results, such as a row-wise and a column-wise copy.

    NVFP4 finds its tensor's scale by an earlier reading, unless `tensor_scale` gives it: a number, an array of one
    element, or one for each matrix of a stack. It multiplies, so it is the reciprocal of vLLM's `global_scale`.
    """
    if not flag(saturate, "saturate"):
        raise ArgumentError(ALWAYS_SATURATES)
    options = None if axis is _LAST else integer(axis, "axis"), scale_layout, rule
    if isinstance(format, (tuple, list)):
        formats = formats_for([as_format(each, *options) for each in format], out)
    else:
        formats = _format_for(as_format(format, *options), out)
    return quantizing.quantize(formats, x, positive_scale(tensor_scale), out)


@operation
def dequantize(q: Quantized, dtype: Any = None, *, saturate: bool = True, out: Any = None) -> Call:
    """`(q.data - q.zero_points) * q.scales * q.tensor_scale`, row-major, and by default as float32."""
    return quantizing.dequantize(dtype, saturate, q, out)


def positive_scale(given: Any) -> Any:
    """Only a number can be looked at here. The kernel makes NaN of any other scale that is not positive."""
    if isinstance(given, Real) and (given < _LEAST_SCALE or not given <= _MOST_SCALE):
        raise ArgumentError(f"tensor_scale is {given!r:.40}; it must be positive, and within the range of f32")
    return given


def formats_for(given: Any, out: Any) -> Any:
    """A format, None or a tuple of those, as a call's option. Each takes on the options of its `out`."""
    if isinstance(given, (tuple, list)):
        if not 0 < len(given) <= MAX_COPIES:
            raise (LimitError if given else ArgumentError)(f"give 1 to {MAX_COPIES} formats, not {len(given)}")
        outs = out if isinstance(out, (tuple, list)) and len(out) == len(given) else [None] * len(given)
        return tuple([_format_for(each, own) for each, own in zip(given, outs)])
    return _format_for(given, out)


def _format_for(given: Any, out: Any) -> Format | None:
    if given is None:
        return None
    format = given if isinstance(given, Format) else as_format(given)
    return merged(format, out.format) if isinstance(out, Quantized) and out.format is not format else format
