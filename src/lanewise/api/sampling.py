"""`lw.nn.sample`, which has kernels of its own."""

from __future__ import annotations

from typing import Any

import numpy as np

from lanewise.api.dispatch import operation
from lanewise.ops import sampling
from lanewise.ops.job import Call
from lanewise.problem.checks import SAMPLING_RANGES, check_range

_NUMBERS = int, float, np.integer, np.floating


@operation
def sample(
    logits: Any,
    seeds: Any,
    *,
    temperature: Any = 1.0,
    top_k: Any = None,
    top_p: Any = None,
    min_p: Any = None,
    out: Any = None,
) -> Call:
    """An int64 token for each row of `logits`, which has shape (B, V), drawn exactly from those that the options keep.

    The options apply in turn to the stable descending order of a row. Each is a number or an array of shape (B,). The
    best token always stays. NaN and minus infinity are never drawn, and a row with nothing else gives -1.

    Args:
        logits: Floats of 16 to 64 bits.
        seeds: An integer for each row. A token depends on its row's logits, options and seed alone.
        temperature: It divides the logits. 0 takes the best token.
        top_k: Keep the first k tokens. 0 keeps all.
        top_p: Keep a token while the probability before it is under this share of what `top_k` kept.
        min_p: Keep the tokens that have at least this share of the best one's probability.
        out: Where to write.
    """
    options = (
        temperature,
        0 if top_k is None else top_k,
        1.0 if top_p is None else top_p,
        0.0 if min_p is None else min_p,
    )
    for name, option in zip(SAMPLING_RANGES, options):
        if isinstance(option, _NUMBERS):
            check_range(name, option, option)
    return sampling.sample(logits, seeds, *options, out)
