"""What Dynamo traces in place of a public function. It sees the arguments packed and the results unpacked, no more."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from lanewise.integrations.torch import operators
from lanewise.integrations.torch.encoding import decode, encode, leaves, plain, rich
from lanewise.ops.registry import function_for

# A node of Dynamo's graph may give tensors and integers, but no text. So it gives the number of its result's form.
_forms: list[Any] = []


def call(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    arguments = plain((args, kwargs))
    if any(isinstance(leaf, np.ndarray) for leaf in leaves(arguments)):
        return _call_outside(function, args, kwargs)
    form, tensors, sizes = _node(function.key, arguments)
    if kwargs.get("out") is not None:
        return kwargs["out"]
    return rich(decode(_form(form), tensors, sizes))


@torch.compiler.allow_in_graph
def _node(key: str, arguments: Any) -> tuple[int, tuple[torch.Tensor, ...], tuple[Any, ...]]:
    args, kwargs = rich(arguments)
    results = operators.call(function_for(key), args, kwargs)
    tensors: list[torch.Tensor] = []
    sizes: list[Any] = []
    form = encode(plain(None if kwargs.get("out") is not None else results), tensors, sizes)
    if form not in _forms:
        _forms.append(form)
    return _forms.index(form), tuple(tensors), tuple(sizes)


@torch.compiler.assume_constant_result
def _form(number: int) -> Any:
    return _forms[number]


@torch.compiler.disable
def _call_outside(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Dynamo would turn NumPy's arrays into tensors, and so the results too."""
    return function(*args, **kwargs)
