"""What all patched modules share: their classes, and the tests that say whether a call may take the fused way."""

from __future__ import annotations

from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from lanewise.arrays import torch_private

_FLOATS = (torch.bfloat16, torch.float32, torch.float16, torch.float64)
_classes: dict[tuple[type, type], type[Patched]] = {}


class Patched(Module):
    """The first base of a patched class. The second is the original, which `super().forward` reaches."""

    runs: ClassVar[str]  # for the report

    @staticmethod
    def objection(module: Any) -> str | None:
        """Why this module cannot be patched, though its class is known."""
        return None

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A patched class has no name to import, so a pickle or a copy holds the original."""
        from lanewise.nn.patching import new_module

        if type(self).__module__ != __name__:  # a subclass of it
            return super().__reduce_ex__(protocol)
        return new_module, type(self).__bases__[1:], self.__getstate__()  # type: ignore[no-untyped-call]


def patched_class(replacement: type[Patched], original: type) -> type[Patched]:
    """It keeps the original's name, by which device maps and FSDP's policies find layers."""
    bases = replacement, original
    if bases not in _classes:
        _classes[bases] = type(original.__name__, bases, {"__module__": __name__})
    return _classes[bases]


def can_fuse(*tensors: Any) -> bool:
    """Whether these are ordinary tensors of floats, or None, in a call that nothing traces or transforms.

    Otherwise the module's own `forward` runs, so that whatever worked before `patch` still does.
    """
    if torch.compiler.is_compiling() or torch.jit.is_tracing():  # type: ignore[attr-defined,no-untyped-call]
        return False
    if torch_private.are_transforms_active() or torch_private.forward_level() >= 0:
        return False
    return all(x is None or (is_ordinary(x) and x.dtype in _FLOATS) for x in tensors)


def is_ordinary(x: Any) -> bool:
    is_dense = type(x) in (Tensor, Parameter) and x.layout == torch.strided and not x.is_nested
    return is_dense and (x.is_cuda or x.is_cpu)


def can_skip(module: Module) -> bool:
    """Whether nothing would notice if its work were done without calling it."""
    return not (torch_private.may_have_hooks(module) or "forward" in vars(module))


def is_autocast(x: Tensor) -> bool:
    return torch.is_autocast_enabled("cuda" if x.is_cuda else "cpu")


def needs_gradient(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
