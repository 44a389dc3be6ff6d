"""Reorder (R), concat (C), binary (B), eltwise (E) and fused (F) workloads for a GPU, and H1 to H10 for a CPU."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import lanewise as lw
from lanewise.bench import cases
from lanewise.bench.peers import Peer
from lanewise.bench.specialists import cutensor, onednn
from lanewise.bench.workload import MISALIGNED_COPIES, Call, Case, Input, Rival, Sizes, Target, Workload

Build = Callable[[Sizes], Case]
FLOATS = ("bfloat16", "float16", "float32")


def _permutation(shape: cases.Shape, axes: cases.Shape, dtype: str) -> Build:
    def build(n: Sizes) -> Case:
        case = cases.permutation(tuple(map(n, shape)), axes, n.dtype(dtype))
        return replace(
            case, rivals=(onednn.rival(onednn.permute, axes), *cutensor.permutation(axes, case.inputs[0].dtype))
        )

    return build


def _blocking(shape: cases.Shape) -> Build:
    return lambda n: cases.blocking(tuple(map(n, shape)), n.dtype("float32"))


def _weights(n: Sizes) -> Case:
    outputs, inputs = n(2048, 16), n(2048, 16)

    def formula(peer: Peer, x: Any, scale: Any) -> Any:
        blocks = cases.to_int8(peer, x / scale).reshape(outputs // 16, 16, inputs // 16, 4, 4, 3, 3)
        return peer.permute(blocks, (0, 2, 5, 6, 3, 1, 4))

    return Case(
        [Input((outputs, inputs, 3, 3)), Input((outputs, 1, 1, 1), fill="positive")],
        lambda x, scale: Call(lw.reorder, x, "OIhw4i16o4i", dtype="int8", scale=scale),
        formula,
    )


def _transposed_fp8(n: Sizes) -> Case:
    return Case(
        [Input((n(16384), n(8192)), n.dtype("bfloat16", FLOATS))],
        lambda x: Call(lw.permute, x, (1, 0), dtype="f8_e4m3", src_scale=3.0),
        lambda peer, x: peer.permute(cases.to_fp8(peer, peer.cast(x, "float32") * 3.0), (1, 0)),
    )


def _append(n: Sizes) -> Case:
    batch, heads, depth = n(32), n(8), n(128)
    return cases.concatenation([(batch, length, heads, depth) for length in (n(2047), 1)], 1, n.dtype("bfloat16"))


def _channels(images: int, dtype: str) -> Build:
    def build(n: Sizes) -> Case:
        pixels = (n(images), n(56), n(56))
        return cases.concatenation([(*pixels, n(channels)) for channels in (3, 19, 7, 32)], 3, n.dtype(dtype))

    return build


def _many_inputs(n: Sizes) -> Case:
    rows = n(8192)
    shapes = [(rows, n(8 + 8 * (index % 8))) for index in range(n(400))]
    return replace(cases.concatenation(shapes, 1, n.dtype("float16")), graph=True)


def _broadcast_piece(n: Sizes) -> Case:
    tokens, heads, shared, dtype = n(8192), n(128), n(64), n.dtype("bfloat16")
    return cases.broadcast_concatenation(tokens, heads, n(128), shared, dtype)


def _seam(n: Sizes) -> Case:
    images, pixels, channels, dtype = n(256), (n(56), n(56)), (n(19), n(45)), n.dtype("float16")
    return cases.blocked_concatenation(images, channels, pixels, dtype, 16)


def _planes(count: int, n: Sizes) -> Case:
    return cases.stacking((n(64), n(1024), n(1024)), n(count), 3, n.dtype("uint8"))


def _sum(n: Sizes) -> Case:
    shape = (n(16384), n(8192))
    return cases.addition(shape, shape, n.dtype("bfloat16", FLOATS))


def _bias(n: Sizes) -> Case:
    channels, dtype = n(256), n.dtype("bfloat16", FLOATS)
    return Case(
        [Input((n(256), channels, n(28), n(28)), dtype), Input((1, channels, 1, 1), dtype)],
        lambda x, bias: Call(lw.binary, "add", x, bias, post=[lw.post.eltwise("relu")]),
        lambda peer, x, bias: peer.function("relu", x + bias),
    )


def _transposed_sum(extent: int) -> Build:
    return lambda n: cases.transposed_addition(n(extent), n(extent), n.dtype("float32", FLOATS))


def _residual(n: Sizes) -> Case:
    def formula(peer: Peer, a: Any, b: Any) -> Any:
        return cases.to_int8(peer, peer.function("relu", peer.cast(a, "float32") * 0.3 + peer.cast(b, "float32") * 0.7))

    return Case(
        [Input((n(256), n(256), n(56), n(56)), "int8")] * 2,
        lambda a, b: Call(lw.binary, "add", a, b, scales=(0.3, 0.7), post=[lw.post.eltwise("relu")]),
        formula,
        check="close",
    )


def _outer_product(n: Sizes) -> Case:
    shared, inner = n(31), n(7)
    return Case(
        [Input((n(16), 1, shared, 1, n(33), inner)), Input((1, n(24), shared, n(25), 1, inner))],
        lambda a, b: Call(lw.binary, "mul", a, b),
        lambda peer, a, b: a * b,
        cases.EVERY_PEER,
    )


def _activation(name: str, shape: cases.Shape, dtype: str, others: tuple[str, ...] = ()) -> Build:
    return lambda n: cases.activation(name, tuple(map(n, shape)), n.dtype(dtype, others))


def _gelu_backward(n: Sizes) -> Case:
    return Case(
        [Input((n(16384), n(8192)), n.dtype("bfloat16", FLOATS))] * 2,
        lambda gradient, x: Call(lw.eltwise_backward, "gelu_tanh", gradient, src=x),
        lambda peer, gradient, x: peer.gelu_tanh_backward(gradient, x),
        check="close",
    )


def _swiglu(n: Sizes) -> Case:
    half = n(14336)

    def swiglu(gate: Any, up: Any, scale: Any) -> Any:
        return lw.math.silu(gate) * up * scale

    def formula(peer: Peer, x: Any) -> Any:
        gate, up = peer.cast(x[:, :half], "float32"), peer.cast(x[:, half:], "float32")
        return cases.to_fp8(peer, peer.function("silu", gate) * up * 3.0)

    return Case(
        [Input((n(8192), 2 * half), n.dtype("bfloat16", FLOATS))],
        lambda x: Call(lw.fuse(swiglu), x[:, :half], x[:, half:], 3.0, dtype="f8_e4m3"),
        formula,
        check="close",
    )


def _images(count: int, dtype: str) -> Build:
    return lambda n: cases.normalisation(n(count), n(224), n(224), dtype)


def _to_fp8(n: Sizes) -> Case:
    return cases.conversion((n(1 << 24),), "float32", "float8_e4m3fn")


def _gpu(id: str, title: str, build: Build, copies: float = 1.15) -> Workload:
    return Workload(id, title, "gpu", build, Target(copies, faster=1 / 1.03), Target(1.05))


def _cpu(id: str, title: str, build: Build, must: Target, goal_copies: float, rival: Rival | None = None) -> Workload:
    def with_rival(n: Sizes) -> Case:
        return replace(build(n), rivals=(rival,)) if rival else build(n)

    return Workload(id, title, "cpu", with_rival, must, Target(goal_copies))


WORKLOADS = [
    _gpu("R1", "transpose", _permutation((8192, 8192), (1, 0), "float32")),
    _gpu("R2", "transpose, odd sizes", _permutation((8191, 8193), (1, 0), "bfloat16"), MISALIGNED_COPIES),
    _gpu("R3", "transpose bytes", _permutation((16384, 16384), (1, 0), "uint8")),
    _gpu("R4", "NCHW to NHWC", _permutation((256, 64, 56, 56), (0, 2, 3, 1), "float16")),
    _gpu("R5", "to nChw16c", _blocking((256, 67, 56, 56))),
    _gpu("R6", "to scaled s8 OIhw4i16o4i", _weights),
    _gpu("R7", "axes 0 2 1 3", _permutation((8, 4096, 32, 128), (0, 2, 1, 3), "bfloat16")),
    _gpu("R8", "axes 5 2 0 4 1 3", _permutation((15, 15, 32, 15, 15, 32), (5, 2, 0, 4, 1, 3), "float32")),
    _gpu("R9", "to scaled, transposed FP8", _transposed_fp8),
    _gpu("R10", "NCHW to NHWC, odd images", _permutation((256, 64, 57, 57), (0, 2, 3, 1), "float16")),
    _gpu("C1", "append on axis 1", _append),
    _gpu("C2", "concat channels", _channels(256, "float16"), MISALIGNED_COPIES),
    _gpu("C3", "concat many", _many_inputs, MISALIGNED_COPIES),
    _gpu("C4", "concat with a broadcast", _broadcast_piece),
    _gpu("C5", "concat nChw16c, seam in a block", _seam, MISALIGNED_COPIES),
    _gpu("C6", "stack on a new last axis", partial(_planes, 3), MISALIGNED_COPIES),
    _gpu("C7", "stack four planes", partial(_planes, 4)),
    _gpu("B1", "add", _sum),
    _gpu("B2", "relu(x + bias)", _bias),
    _gpu("B3", "a + b.T", _transposed_sum(8192)),
    _gpu("B4", "relu(0.3 a + 0.7 b)", _residual),
    _gpu("B5", "a * b, both broadcast", _outer_product, MISALIGNED_COPIES),
    _gpu("E1", "gelu_erf", _activation("gelu", (16384, 8192), "bfloat16", FLOATS)),
    _gpu("E2", "gelu_tanh backward", _gelu_backward),
    _gpu("E3", "mish", _activation("mish", (16384, 8192), "bfloat16", FLOATS), MISALIGNED_COPIES),
    _gpu("F1", "SwiGLU of the halves to FP8", _swiglu),
    _gpu("F2", "to normalised f16 NCHW", _images(1024, "float16")),
    _cpu("H1", "transpose", _permutation((4096, 4096), (1, 0), "float32"), Target(1.5), 1.1),
    _cpu("H2", "transpose, odd sizes", _permutation((8191, 2049), (1, 0), "uint8"), Target(faster=5), 2),
    _cpu("H3", "NCHW to NHWC", _permutation((32, 64, 56, 56), (0, 2, 3, 1), "float32"), Target(1.5), 1.1),
    _cpu("H4", "to nChw16c", _blocking((32, 67, 56, 56)), Target(1.3), 1.05, onednn.rival(onednn.block_channels)),
    _cpu("H5", "to FP8", _to_fp8, Target(faster=1.5), 1.2, onednn.rival(onednn.convert, "float8_e4m3fn")),
    _cpu("H6", "to normalised f32 NCHW", _images(64, "float32"), Target(faster=3), 1.3),
    _cpu(
        "H7", "concat channels", _channels(32, "float32"), Target(faster=1.3), 1.1, onednn.rival(onednn.concat_channels)
    ),
    _cpu("H16", "concat 16-bit channels in the cache", _channels(8, "float16"), Target(1.7), 1.2),
    _cpu("H8", "a + b.T", _transposed_sum(4096), Target(faster=4), 1.2, onednn.rival(onednn.add_transposed)),
    _cpu(
        "H9", "gelu_erf", _activation("gelu", (1 << 24,), "float32"), Target(faster=1), 1.2, onednn.rival(onednn.gelu)
    ),
    _cpu(
        "H10", "gelu_erf", _activation("gelu", (1 << 24,), "bfloat16"), Target(faster=2), 2, onednn.rival(onednn.gelu)
    ),
]
