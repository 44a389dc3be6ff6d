"""The norms of torch and transformers."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

import lanewise as lw
from lanewise import math
from lanewise.nn.norms import layer_norm, rms_norm
from lanewise.nn.patching.calls import Patched, can_fuse, is_autocast
from lanewise.nn.patching.code import uses_only


class _TorchNorm(Patched):
    normalized_shape: tuple[int, ...]
    weight: Tensor | None

    def _normalise(self, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Any:
        raise NotImplementedError

    def _forward(self, x: Tensor, bias: Tensor | None) -> Any:
        shape, weight = tuple(self.normalized_shape), self.weight
        if not (shape and can_fuse(x, weight, bias) and x.shape[-len(shape) :] == shape and x.numel()):
            return super().forward(x)
        if is_autocast(x) or any(each is not None and each.dtype != x.dtype for each in (weight, bias)):
            # torch's rules for these types differ by device and release, so its own result for no rows decides.
            x = x.to(super().forward(x.new_empty((0, *shape))).dtype)
        if len(shape) == 1:
            return self._normalise(x, weight, bias)
        weight, bias = (None if each is None else each.flatten() for each in (weight, bias))
        return self._normalise(x.flatten(-len(shape)), weight, bias).reshape(x.shape)


class LayerNorm(_TorchNorm):
    runs = "layer_norm"
    bias: Tensor | None
    eps: float

    def forward(self, input: Tensor) -> Any:
        return self._forward(input, self.bias)

    def _normalise(self, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Any:
        return layer_norm(x, weight, bias, eps=self.eps)


class RMSNorm(_TorchNorm):
    runs = "rms_norm"
    eps: float | None

    def forward(self, x: Tensor) -> Any:
        return self._forward(x, None)

    def _normalise(self, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Any:
        computed_in = torch.promote_types(x.dtype, torch.float32)
        return rms_norm(x, weight, eps=torch.finfo(computed_in).eps if self.eps is None else self.eps)


class ResidualNorm(Patched):
    """A norm that a decoder layer can give its residual to."""

    weight: Tensor

    def fits(self, x: Tensor) -> bool:
        return can_fuse(x, self.weight) and x.shape[-1:] == self.weight.shape

    def normalise(self, x: Tensor, residual: Tensor | None = None) -> Any:
        raise NotImplementedError


class LlamaNorm(ResidualNorm):
    runs = "rms_norm"
    variance_epsilon: float

    def forward(self, hidden_states: Tensor) -> Any:
        return self.normalise(hidden_states) if self.fits(hidden_states) else super().forward(hidden_states)

    def normalise(self, x: Tensor, residual: Tensor | None = None) -> Any:
        if x.dtype == self.weight.dtype:
            return rms_norm(x, self.weight, eps=self.variance_epsilon, residual=residual)
        total = x if residual is None else x + residual
        wide = total.to(torch.promote_types(x.dtype, self.weight.dtype))
        result = rms_norm(wide, self.weight, eps=self.variance_epsilon)
        return result if residual is None else (result, total)


@lw.fuse
def _gemma_norm(x: Any, residual: Any, weight: Any, eps: Any) -> Any:
    total = x if residual is None else x + residual
    result = total * math.rsqrt(math.mean(total * total) + eps) * (1.0 + weight)
    return result if residual is None else (result, total)


class GemmaNorm(ResidualNorm):
    runs = "RMS norm with 1 + weight"
    eps: float

    @staticmethod
    def objection(module: Any) -> str | None:
        is_known = uses_only(getattr(module._norm, "__func__", None), "eps mean pow rsqrt torch")
        return None if is_known else "its _norm has been replaced"

    def forward(self, x: Tensor) -> Any:
        return self.normalise(x) if self.fits(x) else super().forward(x)

    def normalise(self, x: Tensor, residual: Tensor | None = None) -> Any:
        return _gemma_norm(x, residual, self.weight, self.eps, dtype=x.dtype)
