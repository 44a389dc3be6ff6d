"""Moves payloads of several words to where the sorted indices say, on either kind of device.

With the indices (2, 0, 1), the payloads (a, b, c) become (c, a, b). A thread moves all the words of one.
"""

from __future__ import annotations

from dataclasses import dataclass
from math import prod

from lanewise import ir
from lanewise.core.dtypes import POINTER, S64, DType
from lanewise.core.integers import ceil_divide
from lanewise.core.traits import Traits
from lanewise.core.view import View
from lanewise.ir import Address, Entry, Launch

BLOCK_ELEMENTS = 2048


@dataclass(frozen=True)
class Gather:
    word: DType

    def build(self, traits: Traits) -> ir.Kernel:
        threads = min(traits.block_threads, 256)
        with ir.building("gather_payload", traits, threads) as builder:
            indices, source, target = ir.parameters("arrays", POINTER, 3)
            count, length, step, words = ir.parameters("sizes", S64, 4)
            start = ir.block_index().to(S64) * BLOCK_ELEMENTS
            with ir.count(
                start + ir.thread_index().to(S64), ir.minimum(start + BLOCK_ELEMENTS, count), threads
            ) as place:
                # Offsets that changed during the sort may have left any number here.
                index = ir.minimum(ir.maximum(ir.load(indices, place, S64), 0), length - 1)
                origin = place + (index - place // step % length) * step
                with ir.count(0, words) as word:
                    ir.store(target, place * words + word, ir.load(source, origin * words + word, self.word))
        return builder.finish()


def launch_gather(indices: View, axis: int, source: View, target: View) -> Launch:
    """All three are row-major, and the payloads have their words along one more axis."""
    shape = indices.shape
    arguments: dict[str, list[Entry]] = {
        "arrays": [Address.of(view) for view in (indices, source, target)],
        "sizes": [indices.size, shape[axis], prod(shape[axis + 1 :]), source.shape[-1]],
    }
    blocks, work = ceil_divide(indices.size, BLOCK_ELEMENTS), 8 * source.size * source.dtype.bytes
    return Launch(Gather(source.dtype), blocks, arguments, work=work, detail="gather the values")
