"""From a kernel to machine code with NVRTC, which needs no GPU and no driver."""

from __future__ import annotations

from typing import NamedTuple

from cuda.bindings import nvrtc

from lanewise.core.errors import CompileError, DeviceError
from lanewise.core.traits import Traits
from lanewise.ir import Kernel
from lanewise.targets.cuda import dialect
from lanewise.targets.cuda.traits import NvidiaTraits


class Compiled(NamedTuple):
    cubin: bytes
    source: str
    log: str  # with ptxas' count of registers and spills


def version() -> str:
    try:
        _, major, minor = nvrtc.nvrtcVersion()
    except RuntimeError as error:
        raise DeviceError(f"NVRTC is missing; run `pip install '.[cuda]'` in the checkout ({error})") from error
    return f"NVRTC {major}.{minor}"


def compile_kernel(kernel: Kernel, traits: Traits) -> Compiled:
    assert isinstance(traits, NvidiaTraits)
    source = dialect.source(kernel, traits)
    # NVRTC's own disk cache would start the driver, and would hide the log.
    options = [f"-arch=sm_{traits.architecture}".encode(), b"--fmad=false", b"--ptxas-options=-v", b"--no-cache", b"-w"]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"lanewise.cu", 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
        nvrtc.nvrtcGetProgramLog(program, log)
        text = log.rstrip(b"\0").decode(errors="replace")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise CompileError(f"NVRTC could not compile {kernel.signature.name} ({status.name}):\n{text[:4000]}")
        cubin = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, cubin)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    return Compiled(bytes(cubin), source, text)
