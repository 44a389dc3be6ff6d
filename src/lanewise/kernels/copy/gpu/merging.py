"""Independent launches of the copy kernel become one, in which each thread block finds its arguments in a table."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate

from lanewise.blocks.tables import search_arguments, table_capacity
from lanewise.core.traits import Traits
from lanewise.ir import Address, Entry, Launch, Number
from lanewise.kernels.copy.gpu.kernel import CopyKernel


def merge_launches(launches: Sequence[Launch], traits: Traits) -> Iterator[Launch]:
    kinds: dict[CopyKernel, list[Launch]] = defaultdict(list)
    for launch in launches:
        if isinstance(launch.spec, CopyKernel):
            kinds[_at_any_alignment(launch.spec)].append(launch)
        else:
            yield launch
    for general, alike in kinds.items():
        spec = alike[0].spec if len({launch.spec for launch in alike}) == 1 else general
        assert isinstance(spec, CopyKernel)
        capacity = table_capacity(len(alike), _row_bytes(alike[0], spec), traits) if len(alike) > 1 else 1
        for first in range(0, len(alike), capacity):
            yield _merged(spec._replace(capacity=capacity), alike[first : first + capacity])


def _row_bytes(launch: Launch, spec: CopyKernel) -> int:
    """At most what a piece takes of the table, with its first block. The signature would know, but costs a build."""
    entries = [entry for argument in launch.arguments.values() for entry in argument]
    return 4 + sum(8 if isinstance(entry, Address | Number) else spec.index_type.bytes for entry in entries)


def _at_any_alignment(spec: CopyKernel) -> CopyKernel:
    """The kernel that also serves pieces which differ from this one only in where they start and end."""
    phase = spec.phases[0]
    is_contiguous = all(access.pattern != "scattered" and not access.stage for access in phase.reads + phase.writes)
    if not is_contiguous or spec.bounds or spec.folds or len(phase.writes) > 1 or phase.width * min(spec.bits) < 32:
        return spec
    reads = tuple(
        access._replace(pattern="misaligned") if access.pattern == "aligned" else access for access in phase.reads
    )
    return spec._replace(phases=(phase._replace(run_modes=1, has_edges=True, reads=reads),))


def _merged(spec: CopyKernel, batch: Sequence[Launch]) -> Launch:
    *starts, blocks = accumulate((launch.blocks for launch in batch), initial=0)
    arguments: dict[str, Sequence[Entry]] = {
        name: [entry for launch in batch for entry in launch.arguments[name]] for name in batch[0].arguments
    }
    arguments |= search_arguments(starts)
    shared_bytes, work = max(launch.shared_bytes for launch in batch), sum(launch.work for launch in batch)
    return Launch(spec, blocks, arguments, shared_bytes, work, batch[0].detail)
