"""transformers' gated MLP, and the decoder layer, whose two residual additions need no launches of their own."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from lanewise.nn.activations import gated
from lanewise.nn.patching.calls import Patched, can_fuse, can_skip, is_autocast
from lanewise.nn.patching.norms import ResidualNorm

_ACTIVATIONS = {
    "torch.nn.modules.activation.SiLU": "silu",
    "torch.nn.modules.activation.ReLU": "relu",
    "transformers.activations.SiLUActivation": "silu",
    "transformers.activations.GELUActivation": "gelu_erf",
    "transformers.activations.GELUTanh": "gelu_tanh",
    "transformers.activations.NewGELUActivation": "gelu_tanh",
}


def activation_of(module: Any) -> str | None:
    return _ACTIVATIONS.get(f"{type(module).__module__}.{type(module).__name__}")


class GatedMLP(Patched):
    runs = "gated"
    gate_proj: Module
    up_proj: Module
    down_proj: Any
    act_fn: Module

    @staticmethod
    def objection(module: Any) -> str | None:
        return None if activation_of(module.act_fn) else f"patch does not know {type(module.act_fn).__name__}"

    def forward(self, x: Tensor) -> Any:
        return self.down_proj(self.hidden(x))

    def hidden(self, x: Tensor) -> Any:
        gate, activation = self.gate_proj(x), self.act_fn
        name = activation_of(activation)
        if not (name and can_fuse(gate) and can_skip(activation)):
            return activation(gate) * self.up_proj(x)  # hooks fire in the original's order
        up = self.up_proj(x)
        return gated(gate, up, name) if can_fuse(up) and gate.dtype == up.dtype else activation(gate) * up


class DecoderLayer(Patched):
    runs = "the residual addition, within the norm"
    input_layernorm: Module
    self_attn: Module
    post_attention_layernorm: Module
    mlp: Module

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        if args or "attention_mask" not in kwargs or not can_fuse(hidden_states):
            return super().forward(hidden_states, *args, **kwargs)
        attended, _ = self.self_attn(hidden_states=self.input_layernorm(hidden_states), **kwargs)
        normalised, total = self._add_and_normalise(hidden_states, attended)
        mlp = self.mlp
        if isinstance(mlp, GatedMLP) and self._can_accumulate(mlp, total):
            total.view(-1, total.shape[-1]).addmm_(mlp.hidden(normalised).flatten(0, -2), mlp.down_proj.weight.t())
            return total
        return total + mlp(normalised)

    def _add_and_normalise(self, x: Tensor, attended: Tensor) -> Any:
        norm = self.post_attention_layernorm
        is_alike = attended.shape == x.shape and torch.promote_types(x.dtype, attended.dtype) == x.dtype
        if is_alike and isinstance(norm, ResidualNorm) and can_skip(norm) and can_fuse(attended) and norm.fits(x):
            return norm.normalise(x, attended)
        total = x + attended
        return norm(total), total

    def _can_accumulate(self, mlp: GatedMLP, total: Tensor) -> bool:
        """Whether the last matrix product can add to `total` in place: nothing else may have kept that."""
        down = mlp.down_proj
        if torch.is_grad_enabled() or is_autocast(total) or type(down) is not torch.nn.Linear or down.bias is not None:
            return False
        is_unseen = can_skip(mlp) and can_skip(down) and can_skip(self.post_attention_layernorm)
        is_own = isinstance(self.post_attention_layernorm, ResidualNorm) and total.is_contiguous()
        return is_unseen and is_own and can_fuse(total, down.weight) and down.weight.dtype == total.dtype
