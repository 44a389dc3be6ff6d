"""Which classes `patch` knows, and whether their code is still what the replacements were written for."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch.nn import Module

from lanewise.nn.patching import attention, layers, norms, rotary
from lanewise.nn.patching.calls import Patched
from lanewise.nn.patching.code import uses_only

FAMILIES = ("Llama", "Qwen2", "Qwen3", "Mistral", "Gemma")

_NORM = "dtype float32 mean pow rsqrt to torch variance_epsilon weight"
_ANGLES = "attention_scaling cat cos device dtype float inv_freq sin to torch"
_ATTENTION = (
    "ALL_ATTENTION_FUNCTIONS _attn_implementation apply_rotary_pos_emb attention_dropout config contiguous "
    "eager_attention_forward get_interface head_dim k_proj layer_idx o_proj q_proj reshape scaling shape training "
    "transpose update v_proj view"
)

# By a class's name, with or without its family's: the replacement, and the names that each known `forward` uses.
_KNOWN: dict[str, tuple[type[Patched], list[str]]] = {
    "RMSNorm": (norms.LlamaNorm, [_NORM]),
    "GemmaRMSNorm": (norms.GemmaNorm, ["_norm float type_as weight"]),
    "MLP": (layers.GatedMLP, ["act_fn down_proj gate_proj up_proj"]),
    "DecoderLayer": (layers.DecoderLayer, ["input_layernorm mlp post_attention_layernorm self_attn"]),
    "RotaryEmbedding": (
        rotary.RotaryEmbedding,
        [_ANGLES, f"{_ANGLES} expand isinstance maybe_autocast shape str transpose type"],
    ),
    "Attention": (attention.Attention, [_ATTENTION]),
    "MistralAttention": (attention.MistralAttention, [f"{_ATTENTION} getattr"]),
    "Qwen2Attention": (attention.Qwen2Attention, [f"{_ATTENTION} sliding_window"]),
    "Qwen3Attention": (attention.Qwen3Attention, [f"{_ATTENTION} sliding_window q_norm k_norm"]),
}
_TORCH: dict[type, type[Patched]] = {torch.nn.LayerNorm: norms.LayerNorm, torch.nn.RMSNorm: norms.RMSNorm}


class Unrecognised(Exception):
    """Says why a module is left alone."""


def _family(kind: type) -> str | None:
    """Of one of transformers' own classes. A subclass, or a copy in a model's repository, has none."""
    for family in FAMILIES:
        home = f"transformers.models.{family.lower()}.modeling_{family.lower()}"
        if kind.__module__ == home and getattr(sys.modules.get(home), kind.__name__, None) is kind:
            return family
    return None


def _known(kind: type) -> tuple[type[Patched], list[str]] | None:
    family = _family(kind)
    return _KNOWN.get(kind.__name__) or _KNOWN.get(kind.__name__.removeprefix(family)) if family else None


def is_language_model(module: Module) -> bool:
    return type(module).__name__ == f"{_family(type(module))}ForCausalLM"


def does_work(module: Module) -> bool:
    """Whether the report should speak of it. It does not of containers."""
    if type(module).forward is Module.forward:
        return False
    return not any(True for _ in module.children()) or type(module).__name__.endswith(tuple(_KNOWN))


def replacement_of(kind: Any) -> type[Patched]:
    if kind in _TORCH:
        if getattr(kind.forward, "__globals__", None) is not vars(sys.modules[kind.__module__]):
            raise Unrecognised("something has replaced its class's forward")
        return _TORCH[kind]
    known = _known(kind)
    if not known:
        raise Unrecognised("no class that patch knows")
    replacement, versions = known
    if not any(uses_only(kind.forward, names) for names in versions):
        raise Unrecognised("its forward has been replaced, or is of a version that patch does not know")
    return replacement
