"""Receive buffers in PTX: an `mbarrier` that expects so many bytes, and asynchronous stores that count theirs on it."""

from __future__ import annotations

from collections.abc import Sequence

from lanewise.ir import Value
from lanewise.ir.clusters import BARRIER_BYTES

# Needed once, before the first store to another block: that block has then started, and set up its barriers.
AWAIT_CLUSTER = 'asm volatile("barrier.cluster.wait.aligned;" ::: "memory");'


def opening(receive_buffers: Sequence[Value]) -> str:
    """What a kernel starts with, so that the other blocks have long arrived when it needs them."""
    steps = "".join(
        f"mbarrier.init.shared::cta.b64 [%0+{start - BARRIER_BYTES}], 1; "
        f"mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0+{start - BARRIER_BYTES}], {size}; "
        for start, size in (buffer.attribute for buffer in receive_buffers)
    )
    return (
        f'if (threadIdx.x == 0) asm volatile("{steps}fence.mbarrier_init.release.cluster;"'
        ' :: "r"((u32)__cvta_generic_to_shared(shared_memory)) : "memory");\n'
        # The relaxed arrival orders only what other blocks do to the barriers, and this block's threads use them too.
        'asm volatile("bar.sync 0; barrier.cluster.arrive.relaxed.aligned;" ::: "memory");'
    )


def send(buffer: str, place: str, words: Sequence[str], rank: str) -> str:
    names = ", ".join(f"%{number}" for number in range(3, 3 + len(words)))
    data = f"b32 [a], {names}" if len(words) == 1 else f"v{len(words)}.b32 [a], {{{names}}}"
    inputs = ", ".join(f'"r"({each})' for each in (place, f"{buffer} - {BARRIER_BYTES}", rank, *words))
    return (
        'asm volatile("{.reg .b32 a, b; mapa.shared::cluster.u32 a, %0, %2; mapa.shared::cluster.u32 b, %1, %2; '
        f'st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.{data}, [b];}}" :: {inputs} : "memory");'
    )


def receive(buffer: str) -> str:
    return (
        'asm volatile("{.reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], 0; @!p bra again;}"'
        f' :: "r"({buffer} - {BARRIER_BYTES}) : "memory");'
    )
