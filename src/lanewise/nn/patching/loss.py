"""The loss of transformers' language models, which reads the logits as they are."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from lanewise.nn.losses import cross_entropy
from lanewise.nn.patching.calls import can_fuse, is_ordinary
from lanewise.nn.patching.code import uses_only
from lanewise.nn.patching.recognition import Unrecognised


def replace_loss(model: Any) -> None:
    function = model.loss_function
    if function is causal_loss:
        return
    if not (
        uses_only(function, "contiguous device fixed_cross_entropy float functional nn pad to view")
        and uses_only(
            function.__globals__["fixed_cross_entropy"], "cross_entropy device functional is_tensor nn to torch"
        )
    ):
        raise Unrecognised("it has been replaced, or is of a version that patch does not know")
    model.loss_function = causal_loss


def causal_loss(
    logits: Tensor,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Any = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **options: Any,
) -> Any:
    """Each token's logits predict the next label. The mean is over `num_items_in_batch`, if that is given."""
    if not can_fuse(logits) or not is_ordinary(labels if shift_labels is None else shift_labels):
        from transformers.loss.loss_utils import ForCausalLMLoss

        return ForCausalLMLoss(logits, labels, vocab_size, num_items_in_batch, ignore_index, shift_labels, **options)
    if shift_labels is None:
        shift_labels = torch.nn.functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
    logits, target = logits.reshape(-1, vocab_size), shift_labels.reshape(-1).to(logits.device)
    if num_items_in_batch is None:
        return cross_entropy(logits, target, ignore_index=ignore_index).float()
    count = num_items_in_batch.to(logits.device) if torch.is_tensor(num_items_in_batch) else num_items_in_batch
    return cross_entropy(logits, target, ignore_index=ignore_index, reduction="sum").float() / count
