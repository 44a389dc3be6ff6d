"""A model's kernels between the matrix products, written in Lanewise's public interface."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lanewise.nn.optimizer import AdamW, clip_grad_norm_

__all__ = ["AdamW", "clip_grad_norm_"]

_NEEDING_TORCH = {"AdamW": "optimizer", "clip_grad_norm_": "optimizer"}  # each with its module


def __getattr__(name: str) -> Any:
    if name not in _NEEDING_TORCH:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_NEEDING_TORCH[name]}"), name)


def __dir__() -> list[str]:
    return __all__
