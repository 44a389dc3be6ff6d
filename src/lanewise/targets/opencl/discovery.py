"""Finds OpenCL devices, and works out each one's level and traits from what it reports."""

from __future__ import annotations

import os
from dataclasses import fields, replace
from functools import cache, lru_cache
from typing import Any, get_args

import pyopencl as cl

from lanewise.core.errors import DeviceError
from lanewise.core.integers import floor_power_of_two
from lanewise.targets.cuda.traits import OLDEST_ARCHITECTURE, nvidia_traits
from lanewise.targets.isolation import isolated
from lanewise.targets.opencl import traits as tables
from lanewise.targets.opencl.device import OpenCLDevice, build, sub_group_size
from lanewise.targets.opencl.traits import EXCHANGE_BYTES, PORTABLE, Level, OpenCLTraits, argument_room

_REQUIRED_SIZE = "cl_intel_required_subgroup_size"
_ACCESS_EXTENSIONS = {1: "_char", 2: "_short", 4: "", 8: "_long"}
# The newest first: an extension that the family is the first to have, and its compute units to a processor.
_INTEL_FAMILIES = (
    ("cl_intel_subgroup_2d_block_io", tables.XE_HPC, 8),
    ("cl_intel_subgroup_matrix_multiply_accumulate", tables.XE_HPG, 16),
    ("cl_intel_subgroup_local_block_io", tables.XE_LP, 16),
    ("cl_intel_subgroups", tables.GEN9, 8),
)
_PROBE = "__kernel void probe(__global uint* p) { p[get_global_id(0)] = get_sub_group_size(); }"

# PoCL's usual method takes minutes over the barriers in a sort's branches, and this one seconds.
os.environ.setdefault("POCL_WORK_GROUP_METHOD", "cbs")


@cache
def hardware() -> list[Any]:
    """pyopencl's devices on all platforms, GPUs first."""
    try:
        found = [device for platform in cl.get_platforms() for device in platform.get_devices()]
    except cl.Error as error:
        raise DeviceError(
            "no OpenCL runtime was found; install your GPU's driver, or for the CPU, PoCL or Intel's runtime "
            f"as docs/devices.md says ({error})"
        ) from error
    return sorted(found, key=lambda device: not device.type & cl.device_type.GPU)


@cache
def numbered(number: int) -> OpenCLDevice:
    device = hardware()[number]
    return at_level(cl.Context([device]), device, f"opencl:{number}", os.environ.get("LANEWISE_OPENCL_LEVEL"))


@lru_cache(16)
@isolated
def in_context(context: Any, device: Any) -> OpenCLDevice:
    name = f"opencl:{hardware().index(device)}" if device in hardware() else "opencl"
    return at_level(context, device, name, os.environ.get("LANEWISE_OPENCL_LEVEL"))


def at_level(context: Any, device: Any, name: str, level: str | None) -> OpenCLDevice:
    """The device at the level given, or at its highest."""
    offered = _levels(context, device)
    chosen = next((each for each in offered if each == level or not level), None)
    if chosen is None:
        problem = f"{device.name.strip()} lacks that level" if level in get_args(Level) else "there is no such level"
        raise DeviceError(
            f"LANEWISE_OPENCL_LEVEL is {str(level)[:40]!r}, but {problem}; give one of: {' '.join(offered)}"
        )
    return OpenCLDevice(name, context, device, _traits(device, chosen, offered[chosen]))


def _levels(context: Any, device: Any) -> dict[Level, int]:
    """The levels that the device can run, the highest first, and the lanes at each."""
    extensions, levels = device.extensions.split(), dict[Level, int]()
    lanes = _family(device).warp_size
    if "cl_nv_device_attribute_query" in extensions and _architecture(device) >= OLDEST_ARCHITECTURE:
        levels["nvidia"] = 32
    if "cl_intel_subgroups" in extensions and _REQUIRED_SIZE in extensions:
        levels["intel"] = lanes
    if "cl_khr_subgroup_shuffle" in extensions:
        if _REQUIRED_SIZE in extensions:
            levels["khronos"] = lanes
        elif (size := _natural_warp_size(context, device)) in (8, 16, 32):  # a ballot has 32 bits
            levels["khronos"] = size
    return levels | {"portable": lanes}


def _natural_warp_size(context: Any, device: Any) -> int:
    program = build(cl.Program(context, _PROBE), ["-cl-std=CL3.0"], device)
    return sub_group_size(cl.Kernel(program, "probe"), device, min(device.max_work_group_size, 256))


def _architecture(device: Any) -> int:
    return int(10 * device.compute_capability_major_nv + device.compute_capability_minor_nv)


def _family(device: Any) -> OpenCLTraits:
    if device.type & cl.device_type.GPU:
        for extension, family, units in _INTEL_FAMILIES:
            if extension in device.extensions.split():
                return replace(family, processors=max(device.max_compute_units // units, 1))
    return replace(PORTABLE, name="OpenCL", processors=device.max_compute_units)


def _traits(device: Any, level: Level, lanes: int) -> OpenCLTraits:
    extensions, family = device.extensions.split(), _family(device)
    if level == "nvidia":
        # The runtime keeps a little shared memory, and reports only the first level of the cache.
        shared_bytes, cache_bytes = device.local_mem_size - 64, device.global_mem_cache_size
        cuda = nvidia_traits(_architecture(device), device.max_compute_units, shared_bytes, cache_bytes)
        family = OpenCLTraits(**{field.name: getattr(cuda, field.name) for field in fields(cuda)})
    else:
        shared_bytes = min(device.local_mem_size, 128 << 10) - EXCHANGE_BYTES * (level == "portable")
        family = replace(family, shared_bytes=shared_bytes, cache_bytes=device.global_mem_cache_size or 1 << 20)
    sizes = [size for size, suffix in _ACCESS_EXTENSIONS.items() if f"cl_intel_subgroups{suffix}" in extensions]
    return replace(
        family,
        name=f"{family.name}, {level} level",
        level=level,
        warp_size=lanes,
        block_threads=min(family.block_threads, floor_power_of_two(device.max_work_group_size)),
        argument_bytes=argument_room(device.max_parameter_size),
        has_shuffles=level != "portable",
        has_f64="cl_khr_fp64" in extensions,
        can_fix_warp_size=_REQUIRED_SIZE in extensions,
        has_subgroup_accesses=level == "intel",
        subgroup_access_sizes=tuple(sizes) if level == "intel" else (),
        needs_volatile_loads=device.platform.name == "Portable Computing Language",
        rounds_division=bool(device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT),
    )
