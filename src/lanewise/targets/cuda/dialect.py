"""CUDA C++."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

from lanewise.core.dtypes import DType
from lanewise.ir import Kernel, Value
from lanewise.targets.arguments import entry_name
from lanewise.targets.c.dialect import Dialect, Side
from lanewise.targets.c.printer import print_kernel
from lanewise.targets.c.ptx import Ptx
from lanewise.targets.cuda import clusters
from lanewise.targets.cuda.traits import EARLY_LAUNCH_SINCE, NvidiaTraits
from lanewise.targets.cuda.waiting import find_waits

_TYPES = """\
typedef unsigned u32; typedef int s32; typedef float f32;
typedef unsigned long long u64; typedef long long s64; typedef double f64;"""
# The kernel is launched while the one before it in the stream still runs. This waits for that one's results. It then
# lets the next be launched in turn, but only if that is the same call's: other libraries' kernels have been known to
# read before they wait. A call's last kernel releases its successor as any kernel does, when all its blocks have ended.
_WAIT = (
    'asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; griddepcontrol.wait; @p griddepcontrol.launch_dependents; }"'
    ' :: "r"(releases_early) : "memory");'
)


def source(kernel: Kernel, traits: NvidiaTraits) -> str:
    return print_kernel(_Cuda(kernel, traits))


class _Cuda(Ptx):
    long_suffix = "ull"
    spellings: ClassVar = Dialect.spellings | {
        "block_index": "blockIdx.x",
        "thread_index": "threadIdx.x",
        "barrier": 'asm volatile("bar.sync 0;" ::: "memory")',
        "shared_memory": "(u32)__cvta_generic_to_shared(shared_memory) + {0}",
        "to_bits f32": "__float_as_uint({0})",
        "to_bits f64": "__double_as_longlong({0})",
        "from_bits f32": "__uint_as_float({0})",
        "from_bits f64": "__longlong_as_double({0})",
        "multiply_high u32": "__umulhi({0}, {1})",
        "multiply_high u64": "__umul64hi({0}, {1})",
        "popcount u32": "__popc({0})",
        "popcount u64": "__popcll({0})",
        "leading_zeros u32": "__clz({0})",
        "leading_zeros u64": "__clzll({0})",
    }

    def __init__(self, kernel: Kernel, traits: NvidiaTraits) -> None:
        super().__init__(kernel, traits)
        self.architecture = traits.architecture
        self._waits = set(find_waits(kernel.body) if self.architecture >= EARLY_LAUNCH_SINCE else ())
        self._receive_buffers = [value for value in kernel.body if value.operation == "receive_buffer"]
        if self._receive_buffers:
            self.code.statement(clusters.opening(self._receive_buffers))

    def beside(self, side: Side, value: Value) -> None:
        if (side, value) in self._waits:
            self.code.statement(_WAIT)
        if side == "before" and self._receive_buffers and value is self._receive_buffers[0]:
            self.code.statement(clusters.AWAIT_CLUSTER)

    def send(self, buffer: str, place: str, words: Sequence[str], rank: str) -> None:
        self.code.statement(clusters.send(buffer, place, words, rank))

    def receive(self, buffer: str) -> None:
        self.code.statement(clusters.receive(buffer))

    def parameter(self, name: str, dtype: DType, index: str) -> str:
        return self.code.value(self.c_type(dtype), f"arguments.{name}_[{index}]")

    def loop_opening(self) -> str:
        # Kernels unroll what they want unrolled. The compiler's own adds a division for the trip count, and time.
        return '_Pragma("unroll 1") for (;;)'

    def source(self) -> str:
        signature, resident = self.kernel.signature, self.kernel.resident_blocks
        bounds = f"{signature.threads}, {resident}" if resident else signature.threads
        # As the kernel's own attribute, the size needs nothing of a launch or of a graph that captures one.
        cluster = f" __cluster_dims__({signature.cluster_blocks})" if signature.cluster_blocks > 1 else ""
        return (
            f"{_TYPES}\n{self.argument_structure()}\n"
            "extern __shared__ __attribute__((aligned(128))) char shared_memory[];\n\n"
            f'extern "C" __global__ void __launch_bounds__({bounds}){cluster}\n'
            f"{entry_name(signature)}(const __grid_constant__ Arguments arguments, const u32 releases_early) {{\n"
            f"{self.code.text()}\n}}\n"
        )
