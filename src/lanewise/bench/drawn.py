"""Problems that nobody picked: large ones drawn from a seed, to find cliffs, and small ones in steps of size."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from itertools import count, permutations
from math import exp, isqrt, log, prod
from random import Random
from typing import Any

import torch

import lanewise as lw
from lanewise.bench import cases, drawn_indexed
from lanewise.bench.cases import Shape
from lanewise.bench.peers import Peer
from lanewise.bench.workload import Call, Case, Input, Job, Kind, Target
from lanewise.bench.workloads import reductions

SWEEP_COUNTS = {"gpu": 500, "cpu": 100}
_SWEEP_BYTES = {"gpu": (32 << 20, 256 << 20), "cpu": (32 << 20, 48 << 20)}  # of the inputs
_SMALL_BYTES = [4 << 10 << 2 * step for step in range(7)]
_WIDTHS = ("uint8", "int16", "bfloat16", "float16", "float32", "int32", "float64")
_FLOATS = ("bfloat16", "float16", "float32")
_SUMMED = (*_FLOATS, "float32", "int32")
_CONVERSIONS = [*permutations(_FLOATS, 2), *permutations(("float32", "float64")), ("float32", "int8")]
_CONVERSIONS += [("uint8", target) for target in _FLOATS]
_BLOCKS = (4, 8, 16, 32)
_KEYS = ("float32", "float32", "int32", "bfloat16", "float16", "int64", "uint8")

Drawn = tuple[str, Case]


def _elements(size: int, dtype: str) -> int:
    itemsize: int = getattr(torch, dtype).itemsize
    return size // itemsize


def _between(random: Random, low: float, high: float) -> int:
    """As likely in one octave as in another."""
    return round(exp(random.uniform(log(low), log(high))))


def _extent_near(random: Random, size: float) -> int:
    whole = max(round(size), 2)
    prime = next(n for n in count(whole) if all(n % divisor for divisor in range(2, isqrt(n) + 1)))
    return random.choice((whole, prime, 1 << whole.bit_length() - 1, max(whole // 8 * 8, 2)))


def _shape(random: Random, rank: int, elements: int) -> Shape:
    weights = [random.expovariate(1) for _ in range(rank)]
    shape = [_extent_near(random, elements ** (weight / sum(weights))) for weight in weights]
    longest = weights.index(max(weights))
    shape[longest] = -(-elements * shape[longest] // prod(shape))
    return tuple(shape)


def _axes(random: Random, rank: int) -> Shape:
    axes = tuple(random.sample(range(rank), rank))
    return _axes(random, rank) if axes == tuple(range(rank)) else axes


def _permutation(random: Random, size: int) -> Drawn:
    rank, dtype = random.randint(2, 8), random.choice(_WIDTHS)
    axes = _axes(random, rank)
    return f"permute {axes}", cases.permutation(_shape(random, rank, _elements(size, dtype)), axes, dtype)


def _converting_permutation(random: Random, size: int) -> Drawn:
    rank, (source, target) = random.randint(2, 5), random.choice(_CONVERSIONS)
    axes = _axes(random, rank)

    def convert(peer: Peer, x: Any) -> Any:
        return cases.to_int8(peer, x) if target == "int8" else peer.cast(x, target)

    return f"permute {axes} to {target}", Case(
        [Input(_shape(random, rank, _elements(size, source)), source)],
        lambda x: Call(lw.permute, x, axes, dtype=target),
        lambda peer, x: convert(peer, peer.permute(x, axes)),
        cases.WITH_NUMPY,
    )


def _blocked(random: Random, size: int) -> Drawn:
    dtype, (block, other), channels = random.choice(_WIDTHS), random.sample(_BLOCKS, 2), _between(random, 12, 1024)
    images, *pixels = _shape(random, 3, -(-_elements(size, dtype) // channels))
    shape, source = (images, channels, *pixels), f"{channels} channels from aBcd{block}b"
    ways = [
        (f"to aBcd{block}b", cases.blocking(shape, dtype, block)),
        (source, cases.unblocking(shape, dtype, block, (0, 1, 2, 3))),
        (f"{source} to channels last", cases.unblocking(shape, dtype, block, (0, 2, 3, 1))),
        (f"{source} to aBcd{other}b", cases.reblocking(shape, dtype, block, other)),
    ]
    return random.choice(ways)


def _blocked_concat(random: Random, size: int) -> Drawn:
    dtype, block = random.choice(_WIDTHS), random.choice(_BLOCKS)
    channels = tuple(_between(random, 8, 256) for _ in range(_between(random, 2, 6)))
    images, *pixels = _shape(random, 3, -(-_elements(size, dtype) // sum(channels)))
    case = cases.blocked_concatenation(images, channels, tuple(pixels), dtype, block)
    return f"concat {channels} channels in aBcd{block}b", replace(case, peers=cases.WITH_NUMPY, splits=True)


def _concat(random: Random, size: int) -> Drawn:
    if random.random() < 0.2:
        return _blocked_concat(random, size)
    rank, dtype, pieces = random.randint(1, 5), random.choice(_WIDTHS), _between(random, 2, 24)
    shape, axis = _shape(random, rank, -(-_elements(size, dtype) // pieces)), random.randrange(rank)
    if random.random() < 0.25:
        return f"stack {pieces} on axis {axis + 1}", cases.stacking(shape, pieces, axis + 1, dtype)
    shapes = [(*shape[:axis], random.randint(shape[axis], 2 * shape[axis]), *shape[axis + 1 :]) for _ in range(pieces)]
    return f"concat {pieces} on axis {axis}", cases.concatenation(shapes, axis, dtype)


def _broadcast(random: Random, size: int) -> Drawn:
    rank, dtype = random.randint(2, 6), random.choice(_FLOATS)
    shape = _shape(random, rank, _elements(size, dtype))
    lacking = [random.choice("-abb") for _ in shape]
    first, second = (tuple(1 if each == name else n for n, each in zip(shape, lacking)) for name in "ab")
    return "add", cases.addition(first, second, dtype)


def _mixed_layouts(random: Random, size: int) -> Drawn:
    rank, dtype = random.randint(2, 5), random.choice(_FLOATS)
    shape, axes = _shape(random, rank, _elements(size // 2, dtype)), _axes(random, rank)
    return f"a + b.permute{axes}", Case(
        [Input(tuple(shape[axis] for axis in axes), dtype), Input(shape, dtype)],
        lambda a, b: Call(lw.binary, "add", a, b.permute(axes)),
        lambda peer, a, b: a + peer.transposed(b, axes),
        cases.WITH_NUMPY,
    )


def _view(random: Random, size: int) -> Drawn:
    rank, dtype = random.randint(2, 5), random.choice(_WIDTHS)
    shape = _shape(random, rank, _elements(size, dtype))
    axes = random.choice((tuple(range(rank)), _axes(random, rank)))
    stepped, step = random.randrange(rank), random.choice((1, 2, 3))
    cuts = [
        slice(random.randint(0, min(extent // 8, 3)), None, step if axis == stepped else 1)
        for axis, extent in enumerate(shape)
    ]
    whole = tuple(cut.start + extent * cut.step for extent, cut in zip(shape, cuts))
    return f"x[{', '.join(f'{cut.start}::{cut.step}' for cut in cuts)}], permute {axes}", Case(
        [Input(whole, dtype)],
        lambda x: Call(lw.permute, x[tuple(cuts)], axes),
        lambda peer, x: peer.permute(x[tuple(cuts)], axes),
        cases.WITH_NUMPY,
        traffic=2 * prod(shape) * getattr(torch, dtype).itemsize,
    )


def _sorting(rows: int, length: int, dtype: str, with_indices: bool) -> Case:
    name = "sort_with_indices" if with_indices else "sort"
    return Case(
        [Input((rows, length), dtype)],
        lambda x: Call(getattr(lw, name), x),
        lambda peer, x: getattr(peer, name)(x),
        cases.WITH_NUMPY,
        splits=True,
    )


def _selection(rows: int, length: int, dtype: str, k: int) -> Case:
    def is_right(result: Any, reference: Any, x: Any) -> bool:
        """torch breaks ties as it likes, so the indices need only name the values, each once."""
        values, indices = result
        is_distinct = bool((indices.sort().values.diff() > 0).all())
        return is_distinct and torch.equal(values, reference[0]) and torch.equal(x.gather(-1, indices), values)

    return Case(
        [Input((rows, length), dtype)],
        lambda x: Call(lw.topk, x, k),
        lambda peer, x: peer.topk(x, k),
        cases.WITH_NUMPY,
        check=is_right,
        splits=True,
    )


def _order(random: Random, size: int) -> Drawn:
    dtype = random.choice(_KEYS)
    length = _extent_near(random, _between(random, 2, min(_elements(size, dtype), 1 << 22)))
    rows = -(-_elements(size, dtype) // length)
    if random.random() < 0.4:
        k = _between(random, 1, min(length, 4096))
        return f"top {k}", _selection(rows, length, dtype, k)
    with_indices = random.random() < 0.5
    return "sort with indices" if with_indices else "sort", _sorting(rows, length, dtype, with_indices)


def _reduction(random: Random, size: int) -> Drawn:
    name = random.choice(("sum", "sum", "mean", "max", "min", "argmax", "argmin"))
    rank, dtype = random.randint(1, 4), random.choice(_FLOATS if name == "mean" else _SUMMED)
    axes = tuple(sorted(random.sample(range(rank), 1 if "arg" in name else random.randint(1, max(rank - 1, 1)))))
    shape = _shape(random, rank, _elements(size, dtype))
    return f"{name} over {axes}", reductions.reduction(name, shape, axes, dtype)


def _softmax(random: Random, size: int) -> Drawn:
    dtype = random.choice(_FLOATS)
    length = _extent_near(random, _between(random, 4, min(_elements(size, dtype), 1 << 18)))
    return "softmax", reductions.softmax((-(-_elements(size, dtype) // length), length), dtype)


def _scan(random: Random, size: int) -> Drawn:
    rank, dtype = random.randint(1, 3), random.choice(_SUMMED)
    axis = random.randrange(rank)
    return f"cumsum over {axis}", reductions.scan(_shape(random, rank, _elements(size, dtype)), axis, dtype)


def _indexed(random: Random, size: int) -> Drawn:
    return drawn_indexed.draw(random, lambda rank, dtype: _shape(random, rank, _elements(size, dtype)))


_DENSE = "sweep of dense maps"
_DRAWS: list[tuple[str, Callable[[Random, int], Drawn]]] = [
    *[(_DENSE, _permutation)] * 4,
    *[(_DENSE, draw) for draw in (_converting_permutation, _blocked, _concat, _concat, _broadcast, _mixed_layouts)],
    *[("sweep of views", _view), ("sweep of sorts", _order)] * 2,
    *[("sweep of reductions", draw) for draw in (_reduction, _reduction, _softmax)],
    ("sweep of scans", _scan),
    *[("sweep of gathers and scatters", _indexed)] * 2,
]


def _against_frameworks(case: Case) -> Case:
    return replace(case, peers=tuple(name for name in case.peers if name in ("numpy", "torch")))


def sweep(kind: Kind, seed: int, number: int | None = None, *, is_tiny: bool = False) -> list[Job]:
    """Job W7 of a seed is the same problem however many are drawn."""
    jobs = []
    for index in range(SWEEP_COUNTS[kind] if number is None else number):
        random, (family, draw) = Random(f"{seed} {index}"), _DRAWS[index % len(_DRAWS)]
        title, case = draw(random, 1 << 13 if is_tiny else _between(random, *_SWEEP_BYTES[kind]))
        must = Target(2 if kind == "gpu" and family == _DENSE else None, faster=1 / 1.1)
        offset = random.choice((0, 1, 3)) if draw is _view else 0
        jobs.append(Job(f"W{index}", title, family, _against_frameworks(case), must, offset=offset))
    return jobs


def small(*, is_tiny: bool = False) -> list[Job]:
    """What a decode step does, on inputs from 4 KB to 16 MB. On a GPU it is timed inside a CUDA graph."""
    jobs = []
    for size in _SMALL_BYTES[: 1 if is_tiny else None]:
        width = 1024 if size < 1 << 16 else 4096
        rows = size // 2 // width
        side, vocabulary = 1 << (size // 2).bit_length() // 2, min(size // 4, 1 << 17)
        problems = {
            "transpose": cases.permutation((side, size // 2 // side), (1, 0), "bfloat16"),
            "swap heads": cases.permutation((rows, width // 128, 128), (1, 0, 2), "bfloat16"),
            "convert": cases.conversion((rows, width), "bfloat16", "float32"),
            "concat": cases.concatenation([(rows, width // 2)] * 2, 1, "bfloat16"),
            "add a row": cases.addition((rows, width), (1, width), "bfloat16"),
            "gelu": cases.activation("gelu", (rows, width), "bfloat16"),
            "sort with indices": _sorting(size // 4 // 256, 256, "float32", with_indices=True),
            "top 8": _selection(size // 4 // 256, 256, "float32", 8),
            "top 50": _selection(size // 4 // vocabulary, vocabulary, "float32", 50),
        }
        for number, (title, case) in enumerate(problems.items(), 1):
            case = replace(_against_frameworks(case), splits=False, graph=True)
            jobs.append(Job(f"Z{number}.{size >> 10}", title, "small sizes", case, Target(faster=1 / 1.03)))
    return sorted(jobs, key=lambda job: job.id.partition(".")[0])
