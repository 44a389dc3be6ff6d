"""JAX arrays under a trace, and on a GPU. The call becomes an operation of XLA, through its foreign function interface.

XLA then orders it with its own work, allocates its results and scratch, and keeps its inputs alive. jaxlib ships the
handler that calls back into Python with the buffers and the stream, so nothing needs compiling.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import cache, lru_cache, partial
from operator import attrgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from lanewise.arrays import dlpack_arrays
from lanewise.arrays.jax_arrays import JaxLibrary, check_type, enable_x64, place_of, typing_of
from lanewise.arrays.library import ADDRESS_MASK, HOST, Allocator, Description, Runner, Signature
from lanewise.arrays.reading import READERS, read_all
from lanewise.arrays.tensor import Geometry, Tensor
from lanewise.arrays.types import from_numpy, to_numpy
from lanewise.core.dtypes import DType
from lanewise.core.errors import ArgumentError, ArrayError, DeviceError
from lanewise.core.view import APART, row_major_strides
from lanewise.ops.formats import Quantized
from lanewise.ops.job import Operation
from lanewise.problem.ordering import DATA_DEPENDENT
from lanewise.runtime.call import prepare
from lanewise.runtime.choice import host_device_name
from lanewise.runtime.operands import readable_operands, replace_arrays

# Both have been renamed since JAX 0.6.2.
_varying_axes = attrgetter("manual_axis_type.varying" if hasattr(jax.sharding, "ManualAxisType") else "vma")
_mark_varying = partial(jax.lax.pcast, to="varying") if hasattr(jax.lax, "pcast") else attrgetter("pvary")(jax.lax)


class _Staged(NamedTuple):
    """An array as XLA will hand it over: row-major, aligned, and at this place."""

    array: Any
    place: str


class _StagedLibrary(JaxLibrary):
    publish = None  # type: ignore[assignment]

    def read(self, array: Any, addresses: list[Any], numbers: list[Any]) -> Signature:
        addresses.append(array.array)
        return self, array.array.dtype, array.array.shape, array.place, *typing_of(array.array)

    def describe(self, signature: Signature) -> Description:
        _, native, shape, place, *typing = signature
        check_type(native)
        if not all(isinstance(extent, int) for extent in shape):
            raise ArrayError(f"its shape {shape} is symbolic")
        return Description(self, place, from_numpy(native), shape, row_major_strides(shape), 0, False, *typing)

    def integration(self, place: Any) -> None:
        return None

    def allocator(self, place: Any, dtype: DType, shape: tuple[int, ...], strides: tuple[int, ...]) -> Allocator:
        return lambda like: (jax.ShapeDtypeStruct(shape, to_numpy(dtype)), None)  # type: ignore[no-untyped-call]

    def with_scratch(self, run: Runner, place: Any, size: int) -> Runner:
        return run  # XLA allocates it, as one more result


READERS[_Staged] = _StagedLibrary().read


def call(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if kwargs.get("out") is not None:
        raise ArgumentError("JAX arrays are read-only, so a call on them takes no out=")
    operation, options, operands = function._describe(*args, **kwargs)
    operands = readable_operands(operation, operands)
    signatures = []
    for place in _places(operands):
        arrays: list[Any] = []
        numbers: list[Any] = []
        staged = replace_arrays(operands, lambda array: _Staged(array, place))  # noqa: B023  # used at once
        signatures.append((place, read_all(staged, arrays, numbers)))
    prepared = prepare(operation, options, signatures[0][1])
    if prepared.problem.counts_runs and isinstance(arrays[0], jax.core.Tracer):
        needed = "while JAX traces it, sort_and_group needs num_groups, since shapes cannot depend on data"
        raise ArgumentError(DATA_DEPENDENT if prepared.problem.ordered else needed)
    # The text tells apart numbers that are equal, as the two zeros are.
    launch = _launcher(operation, options, tuple(signatures), host_device_name(), tuple(numbers), repr(numbers))
    with enable_x64(True):  # or 64-bit results would get buffers of half the size
        results = launch(*arrays)
    return prepared.results(results, None, None)


def _places(operands: tuple[Any, ...]) -> list[str]:
    """Where the call may run, the likeliest first. A trace does not tell on which device it will."""
    arrays: list[Any] = []
    replace_arrays(operands, arrays.append)
    is_traced = any(isinstance(array, jax.core.Tracer) for array in arrays)
    for array in arrays:
        if not isinstance(array, (jax.Array, np.ndarray) if is_traced else jax.Array):
            raise DeviceError(
                f"JAX arrays that are traced or on a GPU cannot share a call with a {type(array).__name__}; "
                "put all arrays on one device of JAX's"
            )
    if is_traced:
        return list(dict.fromkeys([*map(place_of, jax.local_devices()), HOST]))
    return [place_of(*arrays[0].devices())]


@lru_cache(maxsize=1024)
def _launcher(
    operation: Operation,
    options: tuple[Hashable, ...],
    signatures: tuple[tuple[str, Signature], ...],
    host_device: str,
    numbers: tuple[Any, ...],
    _: str,
) -> Callable[..., Any]:
    """A function of JAX's from the arrays to the results, and then the scratch."""

    @cache
    def bound_at(place: str) -> Any:
        prepared = prepare(operation, options, dict(signatures)[place])
        return prepared, prepared.bind(host_device if place == HOST else place, APART)

    likeliest, bound = bound_at(signatures[0][0])
    shapes, scratch_bytes = likeliest.allocate(None, []), 0 if likeliest.is_host else bound.schedule.scratch_bytes
    shapes += [jax.ShapeDtypeStruct((scratch_bytes,), np.uint8)] if scratch_bytes else []  # type: ignore[no-untyped-call]

    def run(context: Any, outputs: Sequence[Any], *inputs: Any) -> None:
        place = dlpack_arrays.place_of(inputs[0])
        prepared, bound = bound_at(place)
        buffers = [*inputs, *(outputs[: len(prepared.new)] if place == HOST else outputs)]
        addresses = [dlpack_arrays.address_of(buffer) for buffer in buffers]
        if any(address & ADDRESS_MASK for address in addresses):
            raise ArrayError("XLA gave a buffer that does not start on a multiple of 16 bytes")
        if place != HOST and bound.schedule.scratch_bytes > scratch_bytes:
            raise DeviceError(f"{place} needs more scratch than {signatures[0][0]}, for which the call was traced")
        prepared.check(addresses)
        bound.run(addresses, numbers, None if place == HOST else context.stream)

    def launch(*arrays: Any) -> Any:
        if not bound.schedule.launches:
            return _varying_as(arrays, [jnp.zeros(shape.shape, shape.dtype) for shape in shapes])
        if not any(jnp.issubdtype(shape.dtype, np.inexact) for shape in shapes):
            arrays = jax.lax.stop_gradient(arrays)  # so that `jax.grad` goes round indices
        return _varying_as(arrays, buffer_callback(run, shapes, vmap_method="sequential")(*arrays))

    return jax.jit(launch)


def _varying_as(inputs: Sequence[Any], results: Any) -> Any:
    """Inside `jax.shard_map`, results differ along every axis of the mesh that an input does.

    JAX takes a callback's results to be the same on all shards, and would sum their gradients over the shards.
    """
    axes = frozenset().union(*[_varying_axes(jax.typeof(array)) for array in inputs])
    return _mark_varying(results, tuple(axes)) if axes else results


def _flatten_tensor(tensor: Tensor) -> tuple[tuple[Any], Geometry]:
    """`vmap` and `scan` add axes to the buffer and take them off again. Its rank tells when it is a batch."""
    geometry = tensor._geometry
    if geometry.buffer_rank is None:
        geometry = geometry._replace(buffer_rank=getattr(tensor.buffer, "ndim", None))
    return (tensor.buffer,), geometry


# So that a function under `jit` may return them, and take them.
jax.tree_util.register_pytree_node(Tensor, _flatten_tensor, lambda geometry, parts: Tensor._over(parts[0], geometry))
jax.tree_util.register_pytree_node(
    Quantized,
    lambda q: ((q.data, q.scales, q.tensor_scale, q.zero_points), q.format),
    lambda format, parts: Quantized(parts[0], parts[1], format, *parts[2:]),
)
