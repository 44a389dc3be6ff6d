"""torch tensors that need a gradient, or that torch is tracing.

eager with a gradient     call ──> gradients ──> the direct path
fake tensors, export      call ──> operators ──> gradients, then the fake kernel or the direct path
torch.compile             compiled ──> operators, as above
"""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import torch

from lanewise.arrays.library import Foreign
from lanewise.arrays.reading import read_all
from lanewise.arrays.torch_arrays import has_tangent
from lanewise.core.errors import ArgumentError
from lanewise.integrations.torch import gradients
from lanewise.integrations.torch.encoding import tensors_in
from lanewise.runtime.call import prepare, run


def call(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    operation, options, operands = stated = function._describe(*args, **kwargs)
    numbers: list[Any] = []
    prepared = None
    if not torch._C._len_torch_dispatch_stack() and not torch.compiler.is_compiling():
        with suppress(Foreign), torch.no_grad():
            prepared = prepare(operation, options, read_all(operands, [], numbers))
    if prepared:
        request = gradients.Request(function, args, kwargs, operands, numbers, prepared)
        return gradients.attach(request, lambda: run(stated))
    for tensor in tensors_in((args, kwargs)):
        if torch._C._functorch.is_batchedtensor(tensor) or torch._C._functorch.is_gradtrackingtensor(tensor):
            raise ArgumentError("torch.func's transforms are not supported; use a leading axis, or torch.autograd")
        if has_tangent(tensor):
            raise ArgumentError("forward-mode differentiation is not supported; use backward mode")
    from lanewise.integrations.torch import operators

    return operators.call(function, args, kwargs)
