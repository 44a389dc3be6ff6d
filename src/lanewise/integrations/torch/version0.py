"""Calls in programs of format version 0, restated so that they give the types and values that their graphs expect.

An operator is not told what its graph recorded, so the rules of that version are kept here: NumPy's promotion at each
step, with f32 in place of f64 unless an array has 64 bits. They never change.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache, reduce
from typing import Any, TypeAlias

import torch

from lanewise.arrays.tensor import Tensor
from lanewise.arrays.torch_arrays import from_torch
from lanewise.core.dtypes import BF16, BOOL, F16, F32, F64, S8, S16, S32, S64, U8, U16, U32, U64, DType
from lanewise.formula.promotion import holds
from lanewise.formula.text import from_text, to_text
from lanewise.formula.tracing import Formula, Traced, apply, trace

_Type: TypeAlias = DType | type[int] | type[float]  # an array's, or the class of a Python number

_COMPARISONS = ("less", "less_equal", "equal")
_BINARY_COMPARISONS = ("ge", "gt", "le", "lt", "eq", "ne")
_CLOSED = (
    *("floor_divide", "remainder", "and", "or", "xor", "shift_left", "shift_right", "add", "subtract", "multiply"),
    *("negate", "absolute", "minimum", "maximum", "where", "round", "floor", "ceil", "trunc"),
)
# The parameters that could come by position, of the operations whose default type has changed since.
_PARAMETERS = {
    "binary": ("op", "a", "b"),
    "where": ("cond", "a", "b"),
    "eltwise": ("name", "x"),
    "eltwise_backward": ("name", "grad"),
    "reorder": ("x",),
    "permute": ("x",),
    "concat": ("xs",),
    "stack": ("xs",),
}
_VALUES = ("a", "b", "x", "grad", "src", "dst")


def keywords(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Those with which today's operation means the same."""
    if name == "quantize":  # these two stood for "as the format says"
        return {key: x for key, x in kwargs.items() if (key, x) not in (("axis", -1), ("scale_layout", "row_major"))}
    if name not in _PARAMETERS:
        return kwargs
    given = {**dict(zip(_PARAMETERS[name], args)), **kwargs}
    types = [_type_of(x) for x in given.get("xs") or [given[key] for key in _VALUES if given.get(key) is not None]]
    widest = _widest(types)
    default = _settled(_promoted([*types, float] if given.get("op") == "div" else types, widest), widest)
    if given.get("op") in _BINARY_COMPARISONS:
        default = BOOL
        if {F16, BF16} & set(types) and {int, float} & set(types) and given.get("scales") is None:
            kwargs = {**kwargs, "scales": (1, 1)}  # a number beside a product is not rounded to 16 bits
    if name in ("reorder", "permute"):
        kwargs = {**kwargs, "equal_groups": True}
    if {F16, BF16} & set(types) and kwargs.get("post"):  # likewise for a comparison among the post-ops
        if name in ("reorder", "permute") and kwargs.get("src_scale") is None:
            kwargs = {**kwargs, "src_scale": 1}
        elif name in ("concat", "stack") and kwargs.get("scales") is None:
            kwargs = {**kwargs, "scales": (1,) * len(types)}
    is_stated = kwargs.get("dtype") is not None or kwargs.get("out") is not None
    return kwargs if is_stated or default.kind == "void" else {**kwargs, "dtype": default.name}


def fused_call(text: str, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The formula and the keywords with which today's fused function means the same."""
    arguments: Any = tuple(map(_type_of, args))
    text, defaults, returns_tuple = _restated(text, arguments)
    formats = kwargs.get("quantize")
    if kwargs.get("out") is not None or not (formats is None or isinstance(formats, tuple)):
        return text, kwargs
    if formats and not returns_tuple:  # one result, copied for each format
        defaults *= len(formats)
    asked = kwargs.get("dtype")
    types = tuple(
        None if format else dtype or default.name
        for format, dtype, default in zip(
            formats or [None] * len(defaults), asked if isinstance(asked, tuple) else [asked] * len(defaults), defaults
        )
    )
    return text, {**kwargs, "dtype": types}


@lru_cache(maxsize=1024)
def _restated(text: str, arguments: tuple[_Type, ...]) -> tuple[str, tuple[DType, ...], bool]:
    formula, functions = from_text(text), {"shift_left": _saturating_shift}
    if {F16, BF16} & set(arguments):  # a number beside a product is not rounded to 16 bits
        functions |= {name: lambda a, b, name=name: apply(name, a * 1, b * 1) for name in _COMPARISONS}

    def replayed(*operands: Traced) -> Any:
        values = formula.replay(operands, functions)
        results = [values[result] for result in formula.results]
        return results if formula.returns_tuple else results[0]

    return to_text(trace(replayed, formula.argument_count)), _result_types(formula, arguments), formula.returns_tuple


def _saturating_shift(x: Traced, count: Traced) -> Traced:
    if count.operation == "integer" and 0 <= count.attribute < 64:
        return x * (1 << int(count.attribute))
    return x * apply("pow", 2, count)


def _result_types(formula: Formula, arguments: Sequence[_Type]) -> tuple[DType, ...]:
    widest, types = _widest(arguments), list[_Type]()
    for operation, operands, attribute, _ in formula.steps:
        given = [types[operand] for operand in operands[operation == "where" :]]
        if operation == "argument":
            types.append(arguments[int(attribute)])
        elif not operands:
            types.append(float if operation == "real" else int)
        elif operation in (*_COMPARISONS, "not"):
            types.append(BOOL)
        else:
            types.append(_promoted(given if operation in _CLOSED else [*given, float], widest))
    return tuple([_settled(types[result], widest) for result in formula.results])


def _type_of(operand: Any) -> _Type:
    if isinstance(operand, Tensor):
        return operand._geometry.dtype
    if isinstance(operand, torch.Tensor):
        return from_torch(operand.dtype)
    return BOOL if isinstance(operand, bool) else float if isinstance(operand, float) else int


def _widest(types: Sequence[_Type]) -> DType:
    return F64 if any(isinstance(each, DType) and each.bits == 64 for each in types) else F32


def _promoted(types: Sequence[_Type], widest: DType) -> _Type:
    arrays = [each for each in types if isinstance(each, DType)]
    if not arrays:
        return float if float in types else int
    common = reduce(lambda a, b: _common(a, b, widest), arrays)
    if float in types and not common.is_float:
        return widest
    return S64 if int in types and common is BOOL else common


def _common(a: DType, b: DType, widest: DType) -> DType:
    candidates = (a, b, U8, S8, U16, S16, U32, S32, U64, S64, F16, F32)
    return next((dtype for dtype in candidates if holds(dtype, a) and holds(dtype, b)), widest)


def _settled(found: _Type, widest: DType) -> DType:
    return found if isinstance(found, DType) else widest if found is float else S64
