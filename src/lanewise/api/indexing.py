"""Reading and writing the elements that an array of indices names."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from lanewise.api.dispatch import operation
from lanewise.api.quantization import formats_for
from lanewise.arrays.reading import framework_of
from lanewise.core.checks import integer
from lanewise.core.view import Indexing
from lanewise.ops import indexing as operations
from lanewise.ops.job import Call
from lanewise.ops.lookups import At, as_indices, indexing
from lanewise.runtime.operands import memory_of


def at(x: Any, indices: Any, axis: int | Sequence[int] | None = 0, *, masked: bool = False, fill: Any = 0) -> Any:
    """Stands for `np.take(x, indices, axis)` as an operand or as `out=` of any map, and moves nothing by itself.

        q = lw.quantize(lw.at(tokens, order, masked=True), "fp8_1x128")
        lw.reorder(key, scale=s, out=lw.at(cache, slots, axis=(0, 1), masked=True))

    Indices are integers of any type and rank. A tuple of neighbouring axes, or None for all, is indexed as if
    flattened. Negative indices count from the end. With `masked=True`, an index outside 0 to n - 1 is no element: it
    reads `fill`, and is not written. Any other index out of range is an error in a host array. On a device it reads
    NaN, or an integer type's least value, and is not written.

    Values broadcast against an indexed `out=`. Where it names a place twice, the last value stays on the CPU, and on a
    GPU each element is one of the values.
    """
    return At(x, indices, axis, masked, fill)


@operation
def take(
    x: Any,
    indices: Any,
    axis: int | Sequence[int] | None = 0,
    *,
    masked: bool = False,
    fill: Any = 0,
    dtype: Any = None,
    saturate: bool = True,
    quantize: Any = None,
    out: Any = None,
) -> Call:
    """`np.take(x, indices, axis)`, row-major. The keywords are those of `lw.at` and `lw.reorder`."""
    formats = None if quantize is None else formats_for(quantize, out)
    return operations.take(indexing(axis, masked, fill), dtype, saturate, formats, x, as_indices(indices), out)


@operation
def take_along_axis(
    x: Any, indices: Any, axis: int = -1, *, dtype: Any = None, saturate: bool = True, out: Any = None
) -> Call:
    """`np.take_along_axis(x, indices, axis)`: the indices have the rank of `x`, and broadcast with its other axes."""
    return operations.take(Indexing((integer(axis, "axis"),), False, 0, True), dtype, saturate, None, x, indices, out)


@operation
def put(
    target: Any,
    indices: Any,
    values: Any,
    axis: int | Sequence[int] | None = 0,
    *,
    masked: bool = False,
    reduce: str | None = None,
    saturate: bool = True,
) -> Call:
    """Write `values`, which broadcast and are converted, to `lw.at(target, indices, axis)`, and return `target`.

    With `reduce="sum"`, `"max"` or `"min"`, all the values for a place are combined with what it held, to the same bits
    in every run. Floats are added in f32 or better, and converted at the end.

    A JAX array cannot change, so the result is then a new one.
    """
    library, how = framework_of(type(memory_of(target))), indexing(axis, masked, 0)
    if library and library.is_immutable:
        return operations.put_in_copy(how, reduce, saturate, target, as_indices(indices), values)
    return operations.put(how, reduce, saturate, as_indices(indices), values, target)
