"""What a printed plan says."""

from __future__ import annotations

from math import prod

from lanewise.core.view import View
from lanewise.runtime.prepared import Bound, Prepared


def report(name: str, prepared: Prepared, bound: Bound) -> str:
    views, footprints = prepared.views(), prepared.footprints()
    names = [argument.name for argument in prepared.arguments] + ["result"] * len(views)
    lines = [f"{name} on {bound.device.name}"]
    lines += _shortened([f"  {name}: {view_text(view)}" for name, view in zip(names, views)])
    lines += _shortened(
        [
            f"  launch {number}, grid of {launch.blocks}: " + str(launch.detail).replace("\n", "\n    ")
            for number, launch in enumerate(bound.schedule.launches, 1)
        ]
    )
    # Equal temporaries, as of a call that is made for some of the rows at a time, are listed once.
    temporaries = dict.fromkeys(bound.schedule.temporaries)
    lines += _shortened([f"  temporary of {size} bytes: {purpose}" for purpose, size in temporaries])
    plain = [each for each in zip(views, footprints) if each[0].slot not in prepared.problem.indexed_slots]
    read = sum(_distinct_bytes(view) for view, footprint in plain if footprint.is_read)
    written = sum(_distinct_bytes(view) for view, footprint in plain if footprint.is_written)
    read += sum(map(_distinct_bytes, prepared.problem.indexed_inputs))
    written += sum(map(_distinct_bytes, prepared.problem.indexed_outputs))
    read += sum(each.read for each in bound.schedule.passes)
    written += sum(each.written for each in bound.schedule.passes)
    moved = f"  bytes moved: {read + written} ({read} read, {written} written); scratch: {bound.schedule.scratch_bytes}"
    return "\n".join([*lines, moved])


def view_text(view: View) -> str:
    places = f"strides {view.strides}" if view.strides is not None else f"(size, stride) digits {view.digits}"
    return f"{view.dtype} of shape {view.shape} with {places}"


def _distinct_bytes(view: View) -> int:
    """Each index counts as naming another element."""
    indices = view.lookup.indices if view.lookup else view
    moves = [own[0][1] or other[0][1] for own, other in zip(view.digits, indices.digits)]
    return view.dtype.byte_count(prod(n if is_moving else min(n, 1) for n, is_moving in zip(view.padded, moves)))


def _shortened(lines: list[str], most: int = 12) -> list[str]:
    return lines if len(lines) <= most else [*lines[: most - 2], f"  ... and {len(lines) - most + 1} more", lines[-1]]
