"""One problem of each kind that searches have found furthest from a copy's speed on a GPU (X)."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import lanewise as lw
from lanewise.bench import cases
from lanewise.bench.peers import Peer
from lanewise.bench.workload import MISALIGNED_COPIES, Call, Case, Input, Sizes, Target, Workload
from lanewise.bench.workloads.quantize import Quantizing, quantization, two_way

_Loss = tuple[str, Callable[[Sizes], Case], Target]
_LEVEL_WITH_TORCH = Target(faster=1 / 1.1)
_DENSE_MAP = _LEVEL_WITH_TORCH._replace(copies=2)
_ELEMENTS = 1 << 26


def _view(length: int, cut: slice, n: Sizes) -> Case:
    rows = n(_ELEMENTS // length)
    return Case(
        [Input((rows, length), "int32")],
        lambda x: Call(lw.permute, x[:, cut], (0, 1)),
        lambda peer, x: peer.dense(x[:, cut]),
        traffic=2 * 4 * rows * len(range(length)[cut]),
    )


def _narrow_slices(n: Sizes) -> Case:
    rows, count, width = n(1 << 20), 8, 5
    return Case(
        [Input((rows, 16), "float16")] * count,
        lambda *xs: Call(lw.concat, [x[:, :width] for x in xs], 1),
        lambda peer, *xs: peer.xp.concatenate([x[:, :width] for x in xs], 1),
        traffic=2 * 2 * rows * count * width,
    )


def _tiny_pieces(n: Sizes) -> Case:
    rows = n(1 << 16)
    return replace(cases.concatenation([(rows, 1 + piece % 2) for piece in range(n(700))], 1, "uint8"), graph=True)


def _tiny_axes(n: Sizes) -> Case:
    return cases.permutation((3, 5, 7, n(991), 9, 11, 13), (4, 1, 3, 6, 0, 5, 2), "uint8")


def _packed_transposition(n: Sizes) -> Case:
    rows, columns = n(367) | 1, n(1 << 19, multiple=2)

    def formula(peer: Peer, x: Any) -> Any:
        codes = peer.permute(peer.xp.stack([x & 15, x >> 4], 1).reshape(rows, columns), (1, 0)).reshape(-1, 2)
        return codes[:, 0] | codes[:, 1] << 4

    return Case(
        [Input((rows * columns // 2,), "uint8")],
        lambda x: Call(lw.permute, lw.Tensor(x, (rows, columns), "ab", "u4"), (1, 0)),
        formula,
    )


def _to_channels_last(n: Sizes) -> Case:
    return cases.unblocking((n(128), n(158), n(61), n(60)), "uint8", 8, (0, 2, 3, 1))


def _few_odd_slices(n: Sizes) -> Case:
    return cases.broadcast_concatenation(n(9), n(77_777), 48, 179, "uint8")


def _long_columns(n: Sizes) -> Case:
    return Case(
        [Input((n(1 << 16), n(512)))],
        lambda x: Call(lw.sort, x, axis=0),
        lambda _, x: x.sort(0).values,
    )


def _quantizing(title: str, formats: tuple[lw.Format, ...], columns: int, rows: int = 0, producer: str = "") -> _Loss:
    def build(n: Sizes) -> Case:
        shape = n(rows or _ELEMENTS // columns | 1), n(columns)
        return quantization(Quantizing(title, formats, producer), *shape, "bfloat16", in_graph=bool(rows))

    return title, build, _LEVEL_WITH_TORCH if rows else Target(MISALIGNED_COPIES)


_MXFP4, _TRANSPOSED = (lw.Format("mxfp4"),), {"data_layout": "col_major"}
_LOSSES: list[_Loss] = [
    ("every third element", partial(_view, 3072, slice(None, None, 3)), _LEVEL_WITH_TORCH),
    ("two columns of six", partial(_view, 6, slice(2)), _LEVEL_WITH_TORCH),
    ("concat five columns of each", _narrow_slices, _LEVEL_WITH_TORCH),
    ("concat of pieces of one or two bytes", _tiny_pieces, _DENSE_MAP),
    ("axes 4 1 3 6 0 5 2", _tiny_axes, _DENSE_MAP),
    _quantizing("mxfp4, very short odd rows", _MXFP4, 131),
    _quantizing("mxfp4, short odd rows", _MXFP4, 389),
    _quantizing("RMSNorm to fp8_1x128, very short odd rows", (lw.Format("fp8_1x128"),), 131, producer="rms_norm"),
    _quantizing("fp8_1x128 both ways, one transposed, odd", two_way("fp8_1x128", **_TRANSPOSED), 7167),
    _quantizing("mxfp4 both ways, odd", two_way("mxfp4"), 7167),
    _quantizing("mxfp4 both ways, one transposed, odd", two_way("mxfp4", **_TRANSPOSED), 7167),
    _quantizing("FP8 with a scale for each column, odd", (lw.Format("fp8_row", axis=0),), 7167),
    _quantizing("fp8_row, few long rows", (lw.Format("fp8_row"),), 100_000, rows=8),
    ("sort long columns", _long_columns, _LEVEL_WITH_TORCH),
    ("transpose 4-bit elements, odd rows", _packed_transposition, _DENSE_MAP),
    ("ragged blocks of bytes to channels last", _to_channels_last, _DENSE_MAP),
    ("concat with a broadcast, a few odd slices", _few_odd_slices, _LEVEL_WITH_TORCH),
]
WORKLOADS = [
    Workload(f"X{number}", title, "gpu", build, must) for number, (title, build, must) in enumerate(_LOSSES, 1)
]
