"""Arguments and results as values that torch's graphs can hold.

A *plain* value is a leaf (a tensor, a number, a string or None), or a tuple whose first entry says what it stands for.
Dynamo traces `plain` and `rich`, so they keep to simple Python. `encode` goes on to JSON, with the tensors and symbolic
sizes set aside. That text is all that an operator needs, so an exported graph also runs in another process.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from lanewise.arrays.tensor import Geometry, Sums, Tensor
from lanewise.arrays.types import TypeName, element_type
from lanewise.core.dtypes import DType, named
from lanewise.core.errors import ArgumentError, ArrayError
from lanewise.core.layout import Layout
from lanewise.core.stored import VERSION, unpickle
from lanewise.ops.formats import Format, Quantized
from lanewise.ops.lookups import At
from lanewise.ops.post import PostOp
from lanewise.ops.sorting import ValuesAndIndices

# A graph names public functions and classes, which lie above this package.
lanewise: Any = sys.modules["lanewise"]
_REALS = ("alpha", "beta")


def plain_arguments(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Only eltwise's `alpha` and `beta` become floats. A fused function or a pattern may use the names too."""
    reals = _REALS if function in (lanewise.eltwise, lanewise.eltwise_backward) else ()
    return plain((args, {key: _real(x) if key in reals else x for key, x in kwargs.items()}))


def plain(value: Any) -> Any:
    if isinstance(value, ValuesAndIndices):
        return ("sorted", *[plain(entry) for entry in value])
    if isinstance(value, (list, tuple, range)):
        return ("tuple", *[plain(entry) for entry in value])
    if isinstance(value, dict):
        return ("dict", *[("tuple", key, plain(x)) for key, x in value.items()])
    if isinstance(value, torch.Tensor) or value is None or isinstance(value, (str, int, float)):
        return value
    if isinstance(value, Layout):
        return value.tag
    if isinstance(value, DType):
        return value.name
    if isinstance(value, TypeName):
        return value._type.name
    if isinstance(value, PostOp):
        return ("post", *[plain(_real(x) if value._recipe[0] == "eltwise" else x) for x in value._recipe])
    if isinstance(value, At):
        return ("at", *[plain(part) for part in (value._x, value._indices, *value._options)])
    if isinstance(value, Tensor):
        shape, layout, dtype, sums, size, _ = value._geometry
        return "Tensor", value.buffer, plain(shape), layout.tag, dtype.name, plain(sums), size
    if isinstance(value, Format):
        return "Format", plain(value._given)
    if isinstance(value, Quantized):
        # Scales that are a view of padded memory travel as that memory, since an operator's results may not alias.
        data, stored, *others, _ = value._parts
        visible = None if stored is value.scales else (tuple(value.scales.shape), value.scales.stride())
        return ("Quantized", *[plain(part) for part in (data, stored, visible, value.format, *others)])
    return value


def _real(value: Any) -> Any:
    """An eltwise parameter chooses the algorithm, so it may not stay a symbolic integer."""
    return float(value) if isinstance(value, (int, torch.SymInt)) else value


def rich(value: Any) -> Any:
    """The inverse of `plain`."""
    if not isinstance(value, (list, tuple)):
        return value
    kind, entries = value[0], [rich(entry) for entry in value[1:]]
    if kind == "tuple":
        return tuple(entries)
    if kind == "sorted":
        return ValuesAndIndices(*entries)
    if kind == "dict":
        return dict(entries)
    if kind == "post":
        return PostOp(*entries)
    if kind == "at":
        return At(*entries)
    if kind == "Tensor":
        buffer, shape, tag, dtype, sums, size = entries
        return Tensor._over(buffer, Geometry(shape, Layout(tag), named(dtype), tuple([Sums(*s) for s in sums]), size))
    if kind == "Format":
        return Format(**entries[0])
    if kind != "Quantized":
        raise ArgumentError(f"a stored call holds a {kind!r:.40}, which this Lanewise does not know")
    data, stored, visible, format, *others = entries
    scales = stored if visible is None else stored.as_strided(*visible)
    return Quantized._with_padding(data, scales, stored, format, *others)


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, tuple):
        for entry in value:
            yield from leaves(entry)
    else:
        yield value


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in leaves(plain(value)) if isinstance(leaf, torch.Tensor)]


def encode(value: Any, tensors: list[torch.Tensor], sizes: list[Any], read: list[torch.Tensor] | None = None) -> Any:
    """A plain value as JSON can hold it. Its tensors and symbolic integers are appended to the lists.

    In what a call writes to, indices are only read, and so go to the list `read`.
    """
    if isinstance(value, tuple):
        if read is not None and value and isinstance(value[0], str) and value[0] == "at":
            target, indices, *options = value[1:]
            found = encode(target, tensors, sizes), {"read": encode(indices, read, sizes)}
            return ["at", *found, *encode(tuple(options), tensors, sizes)]
        return [encode(entry, tensors, sizes, read) for entry in value]
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        return {"tensor": len(tensors) - 1}
    if isinstance(value, torch.SymInt):
        sizes.append(value)
        return {"size": len(sizes) - 1}
    if isinstance(value, (torch.SymFloat, torch.SymBool)):  # each value gets a graph of its own
        return float(value) if isinstance(value, torch.SymFloat) else bool(value)
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, (torch.dtype, np.dtype, type)):
        return element_type(value).name
    if value is None or isinstance(value, (str, int, float)):
        return value
    raise ArrayError(f"while torch traces a call, its arrays must be torch tensors, not {type(value).__name__}")


def decode(value: Any, tensors: Sequence[torch.Tensor], sizes: Sequence[Any], read: Sequence[torch.Tensor] = ()) -> Any:
    """The inverse of `encode`."""
    if isinstance(value, list):
        return tuple([decode(entry, tensors, sizes, read) for entry in value])
    if isinstance(value, dict) and "read" in value:
        return decode(value["read"], read, sizes)
    if isinstance(value, dict):
        return tensors[value["tensor"]] if "tensor" in value else sizes[value["size"]]
    return value


@lru_cache(maxsize=1024)
def fused_from(text: str) -> Any:
    """The fused function of a formula's text."""
    return unpickle(VERSION, "formula", text, "fused")
