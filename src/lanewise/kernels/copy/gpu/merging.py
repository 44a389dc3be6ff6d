"""Independent launches of a tile kernel become one, in which each group finds its piece's arguments in a table."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate

from lanewise.blocks.tables import search_arguments, table_capacity
from lanewise.core.traits import Traits
from lanewise.ir import Address, Entry, Launch, Number
from lanewise.kernels.copy.gpu.spec import TileSpec


def merge_launches(launches: Sequence[Launch], traits: Traits) -> Iterator[Launch]:
    kinds: dict[TileSpec, list[Launch]] = defaultdict(list)
    for launch in launches:
        if isinstance(launch.spec, TileSpec):
            kinds[_at_any_alignment(launch.spec)].append(launch)
        else:
            yield launch
    for general, alike in kinds.items():
        spec = alike[0].spec if len({launch.spec for launch in alike}) == 1 else general
        assert isinstance(spec, TileSpec)
        capacity = table_capacity(len(alike), _row_bytes(alike[0], spec), traits) if len(alike) > 1 else 1
        for first in range(0, len(alike), capacity):
            yield _merged(spec._replace(capacity=capacity), alike[first : first + capacity])


def _row_bytes(launch: Launch, spec: TileSpec) -> int:
    """At most what a piece takes of the table, with its first group. The signature would know, but costs a build."""
    entries = [entry for argument in launch.arguments.values() for entry in argument]
    return 4 + sum(8 if isinstance(entry, Address | Number) else spec.index_type.bytes for entry in entries)


def _at_any_alignment(spec: TileSpec) -> TileSpec:
    """The kernel that also serves pieces which differ from this one only in where they start and end."""
    sweep = spec.sweeps[0]
    is_contiguous = all(access.pattern != "scattered" and not access.stage for access in sweep.reads + sweep.writes)
    if not is_contiguous or spec.bounds or spec.folds or len(sweep.writes) > 1 or sweep.width * min(spec.bits) < 32:
        return spec
    reads = tuple(
        access._replace(pattern="shifted") if access.pattern == "vector" else access for access in sweep.reads
    )
    return spec._replace(sweeps=(sweep._replace(run_modes=1, has_edges=True, reads=reads),))


def _merged(spec: TileSpec, batch: Sequence[Launch]) -> Launch:
    *starts, groups = accumulate((launch.blocks for launch in batch), initial=0)
    arguments: dict[str, Sequence[Entry]] = {
        name: [entry for launch in batch for entry in launch.arguments[name]] for name in batch[0].arguments
    }
    arguments |= search_arguments(starts)
    shared_bytes, work = max(launch.shared_bytes for launch in batch), sum(launch.work for launch in batch)
    return Launch(spec, groups, arguments, shared_bytes, work, batch[0].detail)
