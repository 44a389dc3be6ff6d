"""Memory-bound tensor kernels at the speed of a copy, on any shape."""

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

from lanewise import math, post
from lanewise.api.arithmetic import binary, eltwise, eltwise_backward, where
from lanewise.api.compacting import compress, unique
from lanewise.api.fusion import fuse
from lanewise.api.indexing import at, put, take, take_along_axis
from lanewise.api.moving import concat, permute, reorder, split, stack
from lanewise.api.ordering import lexsort, median, nanmedian, nanquantile, quantile, searchsorted
from lanewise.api.quantization import dequantize, quantize
from lanewise.api.rearranging import flip, pad, rearrange, repeat, roll
from lanewise.api.reductions import argmax, argmin, cumsum, max, mean, min, sum
from lanewise.api.runtime import devices, empty, forbid_compiles, plan, set_num_threads, warmup
from lanewise.api.saving import load, save
from lanewise.api.sorting import argsort, place_in_groups, sort, sort_and_group, sort_pairs, sort_with_indices, topk
from lanewise.arrays.tensor import Tensor
from lanewise.core.errors import (
    ArgumentError,
    ArrayError,
    CompileError,
    DeviceError,
    DTypeError,
    IndexRangeError,
    LanewiseError,
    LayoutError,
    LimitError,
    OutOfMemoryError,
    OverlapError,
    ShapeError,
)
from lanewise.core.layout import Layout
from lanewise.core.stored import unpickle
from lanewise.ops.formats import Format, Quantized
from lanewise.runtime.choice import use
from lanewise.runtime.plan import Plan
from lanewise.targets.stats import stats

__version__ = "0.2.0"

if TYPE_CHECKING:
    from lanewise import nn

__all__ = [
    "ArgumentError",
    "ArrayError",
    "CompileError",
    "DTypeError",
    "DeviceError",
    "Format",
    "IndexRangeError",
    "LanewiseError",
    "Layout",
    "LayoutError",
    "LimitError",
    "OutOfMemoryError",
    "OverlapError",
    "Plan",
    "Quantized",
    "ShapeError",
    "Tensor",
    "argmax",
    "argmin",
    "argsort",
    "at",
    "binary",
    "compress",
    "concat",
    "cumsum",
    "dequantize",
    "devices",
    "eltwise",
    "eltwise_backward",
    "empty",
    "flip",
    "forbid_compiles",
    "fuse",
    "lexsort",
    "load",
    "math",
    "max",
    "mean",
    "median",
    "min",
    "nanmedian",
    "nanquantile",
    "nn",
    "pad",
    "permute",
    "place_in_groups",
    "plan",
    "post",
    "put",
    "quantile",
    "quantize",
    "rearrange",
    "reorder",
    "repeat",
    "roll",
    "save",
    "searchsorted",
    "set_num_threads",
    "sort",
    "sort_and_group",
    "sort_pairs",
    "sort_with_indices",
    "split",
    "stack",
    "stats",
    "sum",
    "take",
    "take_along_axis",
    "topk",
    "unique",
    "unpickle",
    "use",
    "warmup",
    "where",
]


def __getattr__(name: str) -> ModuleType:
    """`lw.nn` is written in the names above, and so comes after them."""
    if name != "nn":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module("lanewise.nn")


def __dir__() -> list[str]:
    """Python makes the subpackages attributes too, but they are not public."""
    return __all__
