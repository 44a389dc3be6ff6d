"""JAX's arrays outside a trace. They are never written once the caller has them.

On the CPU a call waits for its inputs and reads them where they lie. JAX shows no stream that its work on a GPU is
ordered on, so there the arrays are only described here, and `integrations.jax` has XLA make the call.
"""

from __future__ import annotations

from functools import cache
from importlib import import_module
from math import prod
from operator import attrgetter
from typing import Any

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from jax.extend.core.primitives import convert_element_type_p

from lanewise.arrays.library import ADDRESS_MASK, HOST, Allocator, Description, Foreign, Library, Signature
from lanewise.arrays.numpy_arrays import aligned_allocator
from lanewise.arrays.types import from_numpy, to_numpy
from lanewise.core.dtypes import BOOL, F32, F64, S32, S64, U8, DType
from lanewise.core.errors import ArrayError, DeviceError, DTypeError
from lanewise.core.layout import dense_view, plain_layout
from lanewise.core.promotion import Promotion

if jax.__version_info__ < (0, 6, 2):
    raise ArrayError(f"Lanewise needs JAX 0.6.2 or later, not {jax.__version__}")
# That is the last release for Python 3.10. Two names have changed since.
enable_x64 = (jax if hasattr(jax, "enable_x64") else import_module("jax.experimental")).enable_x64
_layout_of = attrgetter("format.layout" if jax.__version_info__ >= (0, 7) else "format.device_local_layout")
_WITH_X64, _WITHOUT_X64 = Promotion(real=F64, whole=S64), Promotion(real=F32, whole=S32)


class JaxLibrary(Library):
    name = "JAX"
    is_immutable = True
    memory_errors = (MemoryError, jax.errors.JaxRuntimeError)

    def read(self, array: Any, addresses: list[Any], numbers: list[Any]) -> Signature:
        if isinstance(array, jax.core.Tracer):
            raise Foreign("jax", "an array that JAX is tracing")
        check_type(array.dtype)
        if array.is_deleted():
            raise ArrayError("a JAX array must not be deleted or donated")
        if len(array.devices()) != 1:
            raise Foreign("jax", "a JAX array that is on several devices")
        (device,) = array.devices()
        address = array.block_until_ready().unsafe_buffer_pointer() if device.platform == "cpu" else 0
        addresses.append(address)
        return (
            self,
            array.dtype,
            array.shape,
            _layout_of(array).major_to_minor,
            address & ADDRESS_MASK,
            device,
            *typing_of(array),
        )

    def describe(self, signature: Signature) -> Description:
        _, native, shape, order, misalignment, device, *typing = signature
        dtype = from_numpy(native)
        strides = dense_view(plain_layout(tuple(order)), dtype, shape).strides
        assert strides is not None
        return Description(self, place_of(device), dtype, shape, strides, misalignment, False, *typing)

    def integration(self, place: Any) -> str | None:
        return None if place == HOST else "jax"

    def adopt(self, array: Any, like: Any) -> Any:
        if array.dtype.kind in "mMSU":
            raise DTypeError(f"JAX, the library of the call's arrays, has no type {array.dtype}")
        is_placed_later = isinstance(like, jax.core.Tracer) or len(like.devices()) > 1
        return array if is_placed_later else JaxLibrary.publish(array, like)

    def expresses(self, dtype: DType, is_row_major: bool) -> bool:
        return is_row_major and dtype.bits >= 8 and dtype.kind != "void"

    def allocator(self, place: Any, dtype: DType, shape: tuple[int, ...], strides: tuple[int, ...]) -> Allocator:
        if place == HOST:
            return aligned_allocator(dtype, shape, strides)  # which JAX adopts without a copy
        # JAX reports a lack of memory only to those who wait.
        return lambda like: (jnp.empty(shape, to_numpy(dtype), device=like.device).block_until_ready(), 0)

    @staticmethod
    def publish(array: Any, like: Any) -> Any:
        with enable_x64(True), jax.ensure_compile_time_eval():  # or 64-bit results would be cut short
            return jax.device_put(array, *like.devices(), may_alias=True)

    @staticmethod
    def weaken(array: Any) -> Any:
        with jax.ensure_compile_time_eval():
            return convert_element_type_p.bind(array, new_dtype=array.dtype, weak_type=True, sharding=None)

    def reinterpret(self, array: Any, start: int, dtype: DType, shape: tuple[int, ...]) -> Any:
        flat = array.reshape(-1)
        flat = flat.astype(np.uint8) if from_numpy(array.dtype) is BOOL else flat.view(to_numpy(U8))
        return flat[start : start + prod(shape) * dtype.bytes].view(to_numpy(dtype)).reshape(shape)


def typing_of(array: Any) -> tuple[Promotion, bool]:
    """The rules in force, and whether the array is weakly typed."""
    return _WITH_X64 if jax.config.jax_enable_x64 else _WITHOUT_X64, getattr(array, "weak_type", False)  # type: ignore[attr-defined]


@cache
def check_type(native: Any) -> None:
    """JAX packs elements of under a byte on some devices and in some releases, and does not tell where."""
    if not isinstance(native, np.dtype):
        raise DTypeError(f"JAX arrays of {native} are not supported")
    for kind, limits in ((np.integer, ml_dtypes.iinfo), (np.floating, ml_dtypes.finfo)):
        if jnp.issubdtype(native, kind) and limits(native).bits < 8:
            raise DTypeError(f"JAX arrays of {native} are not supported; for 4-bit types, pass an lw.Tensor of bytes")


def place_of(device: Any) -> str:
    if device.platform != "cpu" and "cuda" not in device.client.platform_version.lower():
        raise DeviceError(f"JAX arrays must be on the CPU or on an NVIDIA GPU, not on {device}")
    return HOST if device.platform == "cpu" else f"cuda:{device.local_hardware_id}"


LIBRARY = JaxLibrary()
