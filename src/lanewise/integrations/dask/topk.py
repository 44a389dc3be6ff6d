"""Top-k by a tree: each chunk keeps its best, and the best of neighbours are chosen from again."""

from __future__ import annotations

from itertools import accumulate
from typing import Any

import numpy as np
from dask.tokenize import tokenize

from lanewise.integrations.dask.blocks import (
    Lazy,
    OnDevice,
    flattened,
    from_tasks,
    lazy,
    meta_of,
    part,
    without_empty_chunks,
)
from lanewise.ops.sorting import ValuesAndIndices
from lanewise.problem import Selected
from lanewise.problem.checks import check_lengths

_FAN_IN = 8

Best = tuple[Any, Any]  # values and indices


def topk(function: Any, selected: Selected, whole: Any, arguments: dict[str, Any]) -> tuple[Lazy, ...]:
    x, lengths, k = arguments["x"], arguments.get("lengths"), arguments["k"]
    metas = [meta_of(result, [x, lengths]) for result in whole]
    x = flattened(x) if selected.flattens else x if x.ndim else x[None]
    axis = selected.axis
    x = without_empty_chunks(x)
    rows = [] if lengths is None else [lazy(lengths, x.chunks[:axis] + x.chunks[axis + 1 :])]
    rows = [each.map_blocks(_checked, x.shape[axis], meta=each._meta) for each in rows]
    choice = function, k, axis, selected.descending
    name = f"lanewise-topk-{tokenize(x, rows, OnDevice(*choice))}"
    tasks: dict[Any, Any] = {}
    for row in np.ndindex(x.numblocks[:axis] + x.numblocks[axis + 1 :]):
        level = []
        for at, start in enumerate(accumulate(x.chunks[axis][:-1], initial=0)):
            level.append((f"{name}-0", at, *row))
            chunk = x.name, *row[:axis], at, *row[axis:]
            tasks[level[-1]] = (OnDevice(_of_chunk, *choice, start), chunk, *[(each.name, *row) for each in rows])
        while len(level) > 1:
            groups = [level[at : at + _FAN_IN] for at in range(0, len(level), _FAN_IN)]
            level = [(f"{name}-{len(level)}", at, *row) for at in range(len(groups))]
            tasks |= {key: (OnDevice(_of_parts, *choice), *group) for key, group in zip(level, groups)}
        tasks[(name, *row[:axis], 0, *row[axis:])] = level[0]
    chunks = (*x.chunks[:axis], (k,), *x.chunks[axis + 1 :])
    pairs = from_tasks(name, tasks, [x, *rows], chunks, x._meta)
    found = [part(pairs, at, chunks, x._meta.astype(dtype)) for at, dtype in enumerate((x.dtype, np.int64))]
    results = [array.astype(meta.dtype).reshape(result.shape) for array, meta, result in zip(found, metas, whole)]
    return ValuesAndIndices(*results)


def _checked(lengths: Any, length: int) -> Any:
    check_lengths(length, lengths)
    return lengths


def _of_chunk(topk: Any, k: int, axis: int, largest: bool, start: int, chunk: Any, lengths: Any = None) -> Best:
    extent = chunk.shape[axis]
    if lengths is not None:
        lengths = np.clip(lengths.astype(np.int64).reshape(-1) - start, 0, extent).reshape(lengths.shape)
    values, indices = topk(chunk, min(k, extent), axis, largest=largest, lengths=lengths)
    return values, np.where(indices < 0, indices, indices + start)


def _of_parts(topk: Any, k: int, axis: int, largest: bool, *parts: Best) -> Best:
    """The parts come in the order of their indices, so ties still go to the lower, and unfilled slots come last."""
    values, indices = (np.concatenate(column, axis) for column in zip(*parts))
    lengths = (indices >= 0).sum(axis, keepdims=True).squeeze(axis)
    values, places = topk(values, min(k, values.shape[axis]), axis, largest=largest, lengths=lengths)
    return values, np.where(places < 0, places, np.take_along_axis(indices, places, axis))
