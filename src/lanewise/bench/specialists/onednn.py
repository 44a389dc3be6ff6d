"""oneDNN's primitives on the CPU. The loader must be able to find libdnnl.so.3, built with OpenMP."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from ctypes import Structure, c_float, c_int, c_int64, c_void_p
from functools import cache, partial
from typing import Any, NamedTuple

import torch

from lanewise.bench import tensors
from lanewise.bench.specialists.binding import Library, c_array
from lanewise.bench.workload import Input, Rival

# Values of its enumerations.
_TYPES = {torch.float16: 1, torch.bfloat16: 2, torch.float32: 3, torch.uint8: 6, torch.float8_e4m3fn: 10}
_CPU, _IN_ORDER, _INFERENCE, _GELU_ERF, _ADD, _BLOCKS_OF_16 = 1, 1, 96, 49, 0x1FFF0, 78
_SOURCE, _DESTINATION, _MANY_SOURCES = 1, 17, 1024


class _Argument(Structure):
    _fields_ = (("role", c_int), ("memory", c_void_p))


class _Operand(NamedTuple):
    array: torch.Tensor
    descriptor: c_void_p


@cache
def _open() -> tuple[Library, c_void_p]:
    library = Library("libdnnl.so.3", "dnnl_")
    return library, library.create("engine_create", _CPU, c_int64(0))


def _described(x: torch.Tensor, shape: Sequence[int], how: str, layout: Any) -> _Operand:
    arguments = len(shape), c_array(c_int64, shape), _TYPES[x.dtype], layout
    return _Operand(x, _open()[0].create(f"memory_desc_create_with_{how}", *arguments))


def _strided(x: torch.Tensor) -> _Operand:
    return _described(x, x.shape, "strides", c_array(c_int64, x.stride()))


def _empty(shape: Sequence[int], dtype: object) -> torch.Tensor:
    return tensors.make(Input(tuple(shape), str(dtype).removeprefix("torch.")), "cpu", is_filled=False)


def _primitive(
    name: str, arguments: Sequence[Any], sources: Sequence[_Operand], out: _Operand, first_role: int = _SOURCE
) -> Callable[[], object]:
    library, engine = _open()
    primitive = library.create("primitive_create", library.create(f"{name}_primitive_desc_create", *arguments, None))
    roles = [
        _Argument(role, library.create("memory_create", each.descriptor, engine, c_void_p(each.array.data_ptr())))
        for role, each in (*enumerate(sources, first_role), (_DESTINATION, out))
    ]
    stream, packed = library.create("stream_create", engine, _IN_ORDER), c_array(_Argument, roles)

    def call() -> object:
        library.call("primitive_execute", primitive, stream, len(roles), packed)
        library.call("stream_wait", stream)
        return out.array

    return call


def _reorder(source: _Operand, out: _Operand) -> Callable[[], object]:
    engine = _open()[1]
    return _primitive("reorder", (source.descriptor, engine, out.descriptor, engine), [source], out)


def permute(axes: Sequence[int], x: torch.Tensor) -> Callable[[], object]:
    view = x.permute(tuple(axes))
    return _reorder(_strided(view), _strided(_empty(view.shape, x.dtype)))


def convert(dtype: str, x: torch.Tensor) -> Callable[[], object]:
    return _reorder(_strided(x), _strided(_empty(x.shape, dtype)))


def block_channels(x: torch.Tensor) -> Callable[[], object]:
    out = _empty((x.shape[0], -(-x.shape[1] // 16), *x.shape[2:], 16), x.dtype)
    return _reorder(_strided(x), _described(out, x.shape, "tag", _BLOCKS_OF_16))


def concat_channels(*pieces: torch.Tensor) -> Callable[[], object]:
    """Of NHWC arrays, which it takes as NCHW with the channels innermost."""
    whole = _empty((*pieces[0].shape[:-1], sum(piece.shape[-1] for piece in pieces)), pieces[0].dtype)
    out, *sources = (_strided(x.movedim(-1, 1))._replace(array=x) for x in (whole, *pieces))
    descriptors = c_array(c_void_p, [source.descriptor for source in sources])
    return _primitive("concat", (_open()[1], out.descriptor, len(pieces), 1, descriptors), sources, out, _MANY_SOURCES)


def add_transposed(a: torch.Tensor, b: torch.Tensor) -> Callable[[], object]:
    *sources, out = operands = [_strided(x) for x in (a, b.T, _empty(a.shape, a.dtype))]
    return _primitive("binary", (_open()[1], _ADD, *(each.descriptor for each in operands)), sources, out)


def gelu(x: torch.Tensor) -> Callable[[], object]:
    source, out = _strided(x), _strided(_empty(x.shape, x.dtype))
    arguments = _open()[1], _INFERENCE, _GELU_ERF, source.descriptor, out.descriptor, c_float(0), c_float(0)
    return _primitive("eltwise_forward", arguments, [source], out)


def rival(prepare: Callable[..., Callable[[], object]], *options: object) -> Rival:
    """From one of the functions above, with its leading arguments."""
    return Rival("onednn", partial(prepare, *options), "cpu", is_compiled=True, is_checked=True)
