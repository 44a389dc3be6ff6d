"""A model's kernels between the matrix products, written in Lanewise's public interface."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lanewise.api.routing import route
from lanewise.api.sampling import sample
from lanewise.nn.activations import gated
from lanewise.nn.attention import append_kv, rope
from lanewise.nn.experts import combine, dispatch
from lanewise.nn.losses import cross_entropy
from lanewise.nn.norms import layer_norm, log_softmax, rms_norm, softmax

if TYPE_CHECKING:
    from lanewise.nn.optimizer import AdamW, clip_grad_norm_
    from lanewise.nn.patching import patch

__all__ = [
    "AdamW",
    "append_kv",
    "clip_grad_norm_",
    "combine",
    "cross_entropy",
    "dispatch",
    "gated",
    "layer_norm",
    "log_softmax",
    "patch",
    "rms_norm",
    "rope",
    "route",
    "sample",
    "softmax",
]

_NEEDING_TORCH = {"AdamW": "optimizer", "clip_grad_norm_": "optimizer", "patch": "patching"}  # each with its module


def __getattr__(name: str) -> Any:
    if name not in _NEEDING_TORCH:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_NEEDING_TORCH[name]}"), name)


def __dir__() -> list[str]:
    return __all__
