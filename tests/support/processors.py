"""CPUs other than the host's, for which code can be generated anywhere."""

from lanewise.targets.cpu.traits import Processor

X86, _AVX2 = "x86_64-unknown-linux-gnu", "+avx2,+fma,+f16c"
PROCESSORS = {
    "sse2": Processor(X86, "x86-64", ""),
    "sse4": Processor(X86, "x86-64-v2", ""),
    "avx2": Processor(X86, "haswell", _AVX2),
    "avx512": Processor(X86, "skylake-avx512", f"{_AVX2},+avx512bw"),
    "aarch64": Processor("aarch64-unknown-linux-gnu", "generic", "+neon"),
}
