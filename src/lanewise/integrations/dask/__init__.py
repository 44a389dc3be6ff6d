"""Dask arrays: a call is checked at once, and becomes a graph whose tasks call Lanewise on the chunks."""

from __future__ import annotations

from inspect import signature
from typing import Any

from lanewise.core.checks import integer, integers
from lanewise.core.errors import ArgumentError
from lanewise.integrations.dask import maps, quantizing, sorting, topk
from lanewise.integrations.dask.outline import outline
from lanewise.runtime.operands import readable_arguments

_BUILDERS: dict[str, Any] = {
    "reorder": maps.reorder,
    "permute": maps.reorder,
    "binary": maps.broadcasting,
    "where": maps.broadcasting,
    "eltwise": maps.broadcasting,
    "eltwise_backward": maps.broadcasting,
    "concat": maps.concat,
    "stack": maps.concat,
    "split": maps.split,
    "quantize": quantizing.quantize,
    "dequantize": quantizing.dequantize,
    "sort": sorting.sort,
    "argsort": sorting.sort,
    "sort_with_indices": sorting.sort,
    "sort_pairs": sorting.sort,
    "topk": topk.topk,
}
_OPTIONS = {"axes": integers, "sizes": integers, "axis": integer, "k": integer}


def call(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Each builder takes the function, the outline of its results, and its arguments."""
    if kwargs.get("out") is not None:
        raise ArgumentError("Dask arrays are lazy and cannot be written to; leave out= out")
    args, kwargs = readable_arguments(function, args, kwargs)
    if hasattr(function, "_unbind"):
        return quantizing.fused(function, outline(function, args, kwargs), args, kwargs)
    if function.__name__ not in _BUILDERS or kwargs.get("offsets") is not None:
        raise ArgumentError(
            "segments and groups may straddle chunks, so offsets= and sort_and_group take no Dask arrays; "
            "use lw.sort_with_indices, or map_blocks to work within each chunk"
        )
    arguments = dict(signature(function).bind(*args, **kwargs).arguments)
    # These may be given as arrays, but are no operands.
    arguments |= {name: read(arguments[name], name) for name, read in _OPTIONS.items() if name in arguments}
    return _BUILDERS[function.__name__](function, outline(function, (), arguments), arguments)
