"""What Dynamo traces in place of a public function. It sees the arguments packed and the results unpacked, no more."""

from __future__ import annotations

import json
from typing import Any

import numpy as np
import torch

from lanewise.integrations.torch import guards, operators, unwrapping_module
from lanewise.integrations.torch.encoding import (
    decode,
    encode,
    leaves,
    plain,
    plain_arguments,
    rich,
)
from lanewise.ops.formats import Format, Quantized
from lanewise.problem.ordering import DATA_DEPENDENT
from lanewise.runtime.operands import readable_arguments


def call(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    arguments = plain_arguments(function, args, kwargs)
    if _holds_numpy(arguments):
        return _call_outside(function, args, kwargs)
    results = _node(function.__name__, None, arguments)
    if function.__name__ == operators.PUT:
        return args[0] if args else kwargs["target"]
    return _unpacked(results, kwargs)


def call_fused(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The graph holds the formula itself, so it means the same in any process and in any of torch's caches."""
    form, operands, keywords = function._take_apart(args, kwargs)
    arguments, attribute = plain((operands, keywords)), guards.attribute_for(function._guarded, form)
    if _holds_numpy(arguments) or not attribute:
        return _call_outside(function, args, kwargs)
    return _unpacked(_node(operators.FUSED, getattr(function._guarded, attribute), arguments), kwargs)


def call_foreach(foreach: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    function = foreach._fused
    form, operands, keywords = function._take_apart(args, kwargs)
    arguments, attribute = plain((operands, keywords)), guards.attribute_for(function._guarded, form)
    has_positions = any(isinstance(each, (list, tuple)) and len(each) > 0 for each in operands)
    if _holds_numpy(arguments) or not attribute or not has_positions:
        return _call_outside(foreach, args, kwargs)
    results = _unpacked(_node(operators.FOREACH, getattr(function._guarded, attribute), arguments), kwargs)
    return results if kwargs.get("out") is not None else operators.as_lists(results)


def _holds_numpy(arguments: Any) -> bool:
    return any(isinstance(leaf, np.ndarray) for leaf in leaves(arguments))


def _unpacked(results: Any, kwargs: dict[str, Any]) -> Any:
    results = rich(_with_text(results[0])) if isinstance(results, list) else results
    if kwargs.get("out") is None:
        return results
    for quantized, format in zip(_quantized_in(kwargs["out"]), results):
        quantized.format = format
    return kwargs["out"]


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _node(name: str, fused: str | None, arguments: Any) -> Any:
    """A tensor or a tuple of them as it is. Anything else is the one entry of a list, as a plain value with no text.

    Here `out` is a copy of the caller's, so a call that writes to it gives its formats, if it has changed any.
    """
    tensors: list[torch.Tensor] = []
    sizes: list[Any] = []
    args, kwargs = rich(decode(encode(arguments, tensors, sizes), tensors, sizes))  # with floats made constant
    out = kwargs.get("out")
    earlier = _formats_in(out)
    formula, numbers = json.loads(fused) if fused else (None, ())
    function = operators.function_named(name, formula)
    if unwrapping_module(tensors):
        results = function(*args, *numbers, **kwargs)
    else:
        results = operators.call(function, *readable_arguments(function, (*args, *numbers), kwargs))
    if out is not None or name == operators.PUT:
        results = () if _formats_in(out) == earlier else _formats_in(out)
    entries = results if type(results) is tuple else (results,)
    return results if all(isinstance(entry, torch.Tensor) for entry in entries) else [_without_text(plain(results))]


def _quantized_in(out: Any) -> list[Quantized]:
    return [each for each in (out if isinstance(out, (tuple, list)) else [out]) if isinstance(each, Quantized)]


def _formats_in(out: Any) -> tuple[Format, ...]:
    return tuple([each.format for each in _quantized_in(out)])


def _without_text(value: Any) -> Any:
    """A node of Dynamo's graph may give tensors and integers only, so a string or a float is a list of characters."""
    if isinstance(value, tuple):
        return tuple([_without_text(entry) for entry in value])
    if isinstance(value, (torch.Tensor, torch.SymInt, int)) or value is None:
        return value
    constant = encode(value, [], [])
    return [ord(character) for character in (f"s{constant}" if isinstance(constant, str) else f"f{constant!r}")]


def _with_text(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple([_with_text(entry) for entry in value])
    if not isinstance(value, list):
        return value
    text = "".join([chr(code) for code in value])
    return text[1:] if text[0] == "s" else float(text[1:])


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _call_outside(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Dynamo would turn NumPy's arrays into tensors, and so the results too."""
    return function(*args, **kwargs)


@torch.compiler.disable(reason=DATA_DEPENDENT)  # type: ignore[no-untyped-call, untyped-decorator]
def call_waiting(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The graph ends here, as it does at torch's own `x[mask]`."""
    return function(*args, **kwargs)
