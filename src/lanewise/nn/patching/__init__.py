"""`lw.nn.patch`: a torch model's own modules, made to run on Lanewise's kernels.

A module that is recognised gets a subclass of its class, with another `forward`. It stays the same object, so its
parameters, hooks and place in the model are untouched, and no class or function that other models use is changed.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

import torch

import lanewise as lw
from lanewise.nn.patching import loss, recognition
from lanewise.nn.patching.calls import Patched, patched_class
from lanewise.nn.patching.layers import GatedMLP

_NAMES_SHOWN = 2


@dataclass(frozen=True)
class Entry:
    name: str  # as `named_modules` gives it
    kind: str  # the name of its class
    note: str  # what Lanewise runs, or why it runs nothing


@dataclass(frozen=True, repr=False)
class Report:
    """What `patch` replaced, and what it left."""

    replaced: tuple[Entry, ...]
    left: tuple[Entry, ...]

    def __repr__(self) -> str:
        return "\n".join(["Replaced:", *_lines(self.replaced), "Left:", *_lines(self.left)])


def _lines(entries: tuple[Entry, ...]) -> list[str]:
    alike = defaultdict(list)
    for entry in entries:
        alike[entry.kind, entry.note].append(entry.name or "the model")
    lines = []
    for (kind, note), names in alike.items():
        shown = names[:_NAMES_SHOWN] + ["..."] * (len(names) > _NAMES_SHOWN)
        lines.append(f"  {len(names):4} x {kind}: {note} ({', '.join(shown)})")
    return lines or ["  nothing"]


def patch(model: torch.nn.Module) -> Report:
    """Make a model's norms, gated MLPs, rotary embedding and loss run on Lanewise, in place, and report on it.

    It knows torch's `LayerNorm` and `RMSNorm`, and transformers' Llama, Qwen2, Qwen3, Mistral and Gemma. A module that
    it does not recognise exactly is left alone. Parameters, `state_dict`, hooks and other models stay as they were.
    """
    if not isinstance(model, torch.nn.Module):
        raise lw.ArgumentError(f"patch takes a torch.nn.Module, not {type(model).__name__}")
    replaced, left, absorbed = [], [], set()
    for name, module in model.named_modules():
        kind = type(module).__name__
        if module in absorbed:
            continue
        try:
            if recognition.is_language_model(module):
                name, kind = f"{name}.loss_function".lstrip("."), "loss"
                loss.replace_loss(module)
                replaced.append(Entry(name, kind, "cross-entropy, with no f32 copy of the logits"))
            elif isinstance(module, Patched) or recognition.does_work(module):
                replaced.append(Entry(name, kind, _replace_class(module).runs))
                if isinstance(module, GatedMLP):
                    absorbed.add(module.act_fn)
        except recognition.Unrecognised as reason:
            left.append(Entry(name, kind, str(reason)))
    return Report(tuple(replaced), tuple(left))


def _replace_class(module: torch.nn.Module) -> Patched:
    if "forward" in vars(module):
        raise recognition.Unrecognised("something has set its forward")
    if not isinstance(module, Patched):
        replacement = recognition.replacement_of(type(module))
        if reason := replacement.objection(module):
            raise recognition.Unrecognised(reason)
        module.__class__ = patched_class(replacement, type(module))
    assert isinstance(module, Patched)
    return module


def new_module(original: type) -> torch.nn.Module:
    """Pickles name this function. One may be opened beside a release of transformers that `patch` does not know."""
    try:
        return object.__new__(patched_class(recognition.replacement_of(original), original))
    except recognition.Unrecognised:
        return object.__new__(original)
