"""torch tensors that need a gradient, or that torch is tracing.

eager with a gradient     call ──> eager ──> the direct path, then gradients
fake tensors, export      call ──> operators ──> gradients, then the fake kernel or the direct path
torch.compile             compiled ──> operators, as above
"""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import torch

from lanewise.arrays.library import Foreign, Unreadable
from lanewise.arrays.torch_arrays import has_tangent
from lanewise.core.errors import ArgumentError
from lanewise.integrations.torch import eager, gradients, lists
from lanewise.integrations.torch.encoding import tensors_in
from lanewise.ops.job import Call
from lanewise.runtime.call import prepare, read_operands, run
from lanewise.runtime.operands import readable_arguments, readable_operands
from lanewise.runtime.prepared import Prepared


def call(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    operation, options, operands = function._describe(*args, **kwargs)
    prepared = None
    if not torch._C._len_torch_dispatch_stack() and not torch.compiler.is_compiling():
        with suppress(Foreign):
            try:
                prepared, addresses, numbers = _prepare((operation, options, operands))
            except Unreadable:
                operands = readable_operands(operation, operands)
                prepared, addresses, numbers = _prepare((operation, options, operands))
    if prepared:
        request = gradients.Request(prepared, operands, numbers)
        if prepared.is_batch:
            return lists.attach(request, lambda: run((operation, options, operands)), function, args, kwargs)
        return eager.call((operation, options, operands), request, addresses)
    for tensor in tensors_in((args, kwargs)):
        if torch._C._functorch.is_batchedtensor(tensor) or torch._C._functorch.is_gradtrackingtensor(tensor):
            raise ArgumentError("torch.func's transforms are not supported; use a leading axis, or torch.autograd")
        if has_tangent(tensor):
            raise ArgumentError("forward-mode differentiation is not supported; use backward mode")
    from lanewise.integrations.torch import operators

    return operators.call(function, *readable_arguments(function, args, kwargs))


def _prepare(stated: Call) -> tuple[Prepared, list[Any], list[Any]]:
    """The prepared call, its addresses and its numbers."""
    operation, options, operands = stated
    addresses: list[Any] = []
    numbers: list[Any] = []
    with torch.no_grad():
        return prepare(operation, options, read_operands(operation, operands, addresses, numbers)), addresses, numbers
