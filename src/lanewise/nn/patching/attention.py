"""transformers' attention layers, for the sake of their rotation. The attention itself is the model's own choice."""

from __future__ import annotations

import inspect
import sys
from functools import cache
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from lanewise.nn.patching import decoding
from lanewise.nn.patching.calls import Patched, can_fuse, is_autocast, is_ordinary, needs_gradient
from lanewise.nn.patching.rotary import rotate


@cache
def _home(kind: Any) -> tuple[ModuleType, bool]:
    """The file of transformers that a layer is from, and whether its release gives a cache the call's options."""
    original: Any = next(each for each in kind.__mro__ if each.__module__.startswith("transformers."))
    return sys.modules[original.__module__], "cache" in inspect.signature(original.forward).parameters


class Attention(Patched):
    runs = "the rotation of queries and keys"
    q_proj: Module
    k_proj: Module
    v_proj: Module
    o_proj: Module
    config: Any
    head_dim: int
    layer_idx: int
    scaling: float
    attention_dropout: float

    @staticmethod
    def objection(module: Any) -> str | None:
        """Other libraries put a rotation of their own in its place, so it is tried on one pair."""
        x, cos, sin = torch.tensor([[1.0, 2.0, 3.0, 4.0], [5.0] * 4, [7.0] * 4], device="cpu").view(3, 1, 1, 4)
        try:
            results = _home(module.__class__)[0].apply_rotary_pos_emb(x[None], x[None], cos, sin)
            is_known = [each.flatten().tolist() for each in results] == [[-16, -18, 22, 34]] * 2
        except Exception:
            is_known = False
        return None if is_known else "something has replaced apply_rotary_pos_emb"

    def _options(self) -> dict[str, Any]:
        """Those that the family adds for the attention."""
        return {}

    def _heads(self, x: Tensor) -> list[Tensor]:
        """Queries, keys and values, of shape (batch, tokens, heads, D)."""
        return [each(x).unflatten(-1, (-1, self.head_dim)) for each in (self.q_proj, self.k_proj, self.v_proj)]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        x, table = kwargs.get("hidden_states"), kwargs.get("position_embeddings")
        if args or x is None or table is None or not can_fuse(x, *table) or not self._fits(x, *table):
            return super().forward(*args, **kwargs)
        home, is_cache_renamed = _home(type(self))  # type: ignore[arg-type]
        if is_cache_renamed and "past_key_values" in kwargs:  # the original warns of that name
            return super().forward(**kwargs)
        del kwargs["hidden_states"], kwargs["position_embeddings"]
        mask, past = (
            kwargs.pop("attention_mask", None),
            kwargs.pop("cache" if is_cache_renamed else "past_key_values", None),
        )

        query, key, value = self._heads(x)
        # Under autocast the table is wider than the heads, but attention would round them back.
        is_fused = can_fuse(query, key) and (is_autocast(x) or query.dtype == key.dtype == table[0].dtype)
        layer = is_fused and past is not None and decoding.static_layer(past, self.layer_idx, query, key, value)
        if layer:
            query = decoding.rotate_and_append(layer, query, key, value, *table).transpose(1, 2)
            key, value = layer.keys, layer.values
        else:
            if is_fused:
                query, key = (each.transpose(1, 2) for each in rotate(query, key, *table))
            else:
                query, key = home.apply_rotary_pos_emb(query.transpose(1, 2), key.transpose(1, 2), *table)
            value = value.transpose(1, 2)
            if past is not None:
                key, value = past.update(key, value, self.layer_idx, **({"kwargs": kwargs} if is_cache_renamed else {}))

        attend = home.ALL_ATTENTION_FUNCTIONS.get_interface(
            self.config._attn_implementation, home.eager_attention_forward
        )
        dropout = self.attention_dropout if self.training else 0.0
        if layer and not dropout and _is_plain_sdpa(attend, mask, key, kwargs):
            result, weights = decoding.attend(query, key, value, mask, self.scaling), None
        else:
            options = {"dropout": dropout, "scaling": self.scaling, **self._options()}
            result, weights = attend(self, query, key, value, mask, **options, **kwargs)
        return self.o_proj(result.reshape(*x.shape[:-1], -1).contiguous()), weights

    def _fits(self, x: Tensor, cos: Tensor, sin: Tensor) -> bool:
        if x.ndim != 3 or self.head_dim % 2 or needs_gradient(cos, sin) or cos.shape != sin.shape:
            return False
        return cos.shape[1:] == (x.shape[1], self.head_dim) and cos.shape[0] in (1, x.shape[0])


def _is_plain_sdpa(attend: Any, mask: Any, keys: Tensor, options: dict[str, Any]) -> bool:
    if getattr(attend, "__globals__", {}).get("__name__") != "transformers.integrations.sdpa_attention":
        return False
    if not is_ordinary(mask) or mask.dtype != torch.bool or mask.shape[1:] != (1, 1, keys.shape[2]):
        return False
    return not any(options.get(name) is not None for name in ("softcap", "position_bias"))


class MistralAttention(Attention):
    def _options(self) -> dict[str, Any]:
        return {"sliding_window": getattr(self.config, "sliding_window", None)}


class Qwen2Attention(Attention):
    sliding_window: int | None

    def _options(self) -> dict[str, Any]:
        return {"sliding_window": self.sliding_window}


class Qwen3Attention(Qwen2Attention):
    q_norm: Module
    k_norm: Module

    def _heads(self, x: Tensor) -> list[Tensor]:
        query, key, value = super()._heads(x)
        return [self.q_norm(query), self.k_norm(key), value]
