"""OpenCL C above the portable level: Khronos' sub-groups, Intel's, and NVIDIA's inline PTX."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

from lanewise.ir import Kernel, Value
from lanewise.targets.c.dialect import Place
from lanewise.targets.c.printer import print_kernel
from lanewise.targets.c.ptx import Ptx
from lanewise.targets.opencl.dialect import Portable
from lanewise.targets.opencl.traits import OpenCLTraits

_SUBGROUP_ACCESSES = {1: ("_uc", "uchar"), 2: ("_us", "ushort"), 4: ("", "uint"), 8: ("_ul", "ulong")}


class _Khronos(Portable):
    shuffle_function = "sub_group_shuffle"
    spellings: ClassVar = Portable.spellings | {
        "warp_barrier": "sub_group_barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)"
    }

    def attributes(self) -> str:
        if self.traits.can_fix_warp_size and "sub_group_" in self.code.text():
            return f"{super().attributes()} __attribute__((intel_reqd_sub_group_size({self.traits.warp_size})))"
        return super().attributes()

    def shuffle(self, requests: Sequence[tuple[str, str | int]]) -> list[str]:
        return [
            self.code.fresh("u32", f"{self.shuffle_function}{'_xor' * isinstance(lane, int)}({word}, (u32){lane})")
            for word, lane in requests
        ]

    def ballot(self, condition: str) -> str:
        return self.code.fresh("u32", f"sub_group_reduce_add((u32){condition} << get_sub_group_local_id())")


class _Intel(_Khronos):
    shuffle_function = "intel_sub_group_shuffle"

    def load(self, place: Place) -> list[str]:
        if not self._is_subgroup_access(place):
            return super().load(place)
        loaded = f"intel_sub_group_block_read{_SUBGROUP_ACCESSES[place.size][0]}({_warp_address(place)})"
        return self.split_words(self.code.fresh("u64", loaded)) if place.size == 8 else [self.code.fresh("u32", loaded)]

    def store(self, place: Place, words: Sequence[str]) -> None:
        if not self._is_subgroup_access(place):
            return super().store(place, words)
        suffix, c_type = _SUBGROUP_ACCESSES[place.size]
        value = self.join_words(*words) if place.size == 8 else words[0]
        return self.code.statement(f"intel_sub_group_block_write{suffix}({_warp_address(place)}, ({c_type}){value});")

    def _is_subgroup_access(self, place: Place) -> bool:
        return place.access.subgroup and place.size in self.traits.subgroup_access_sizes


def _warp_address(place: Place) -> str:
    """The first lane's address, which all lanes must give."""
    _, c_type = _SUBGROUP_ACCESSES[place.size]
    return f"(__global {c_type}*)({place.pointer} + {place.offset}) - get_sub_group_local_id()"


class _Nvidia(Ptx, Portable):
    spellings: ClassVar = Portable.spellings | {"shared_memory": "(u32)(size_t)shared_memory + {0}"}

    def __init__(self, kernel: Kernel, traits: OpenCLTraits) -> None:
        super().__init__(kernel, traits)
        self.architecture = traits.architecture

    def trip_opening(self, loop: Value) -> str:
        return ""

    def loop_opening(self) -> str:
        return "\n#pragma unroll 1\nfor (;;)"


_DIALECTS = {"portable": Portable, "khronos": _Khronos, "intel": _Intel, "nvidia": _Nvidia}


def source(kernel: Kernel, traits: OpenCLTraits) -> str:
    return print_kernel(_DIALECTS[traits.level](kernel, traits))


def options(kernel: Kernel, traits: OpenCLTraits) -> list[str]:
    """What the device's compiler must be told."""
    chosen = ["-w", *["-cl-fp32-correctly-rounded-divide-sqrt"] * traits.rounds_division]
    if traits.level == "khronos":
        chosen.append("-cl-std=CL3.0")
    if traits.level == "nvidia":
        # Without a limit, the compiler may take more registers than let the block start.
        threads = kernel.signature.threads * max(kernel.resident_blocks, 1)
        chosen.append(f"-cl-nv-maxrregcount={min(65536 // threads // 8 * 8, traits.registers)}")
    return chosen
