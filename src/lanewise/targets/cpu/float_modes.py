"""LLVM text that gives a thread IEEE's default floating-point modes for a while.

Those are: subnormals kept, rounding to nearest, and no traps. `%earlier = @enter_default_modes()` begins the stretch
and `@restore_modes(%earlier)` ends it. LLVM does not know that arithmetic depends on the modes and may move it past
either, so the arithmetic in between must be in a function that is not inlined.
"""

from __future__ import annotations

from lanewise.targets.cpu.traits import Processor

# MXCSR is 0x1F80 by default. Its six lowest bits only record what has happened.
_X86 = """
declare void @llvm.x86.sse.stmxcsr(ptr)
declare void @llvm.x86.sse.ldmxcsr(ptr)

define internal i64 @read_modes() nounwind {
  %cell = alloca i32
  call void @llvm.x86.sse.stmxcsr(ptr %cell)
  %register = load i32, ptr %cell
  %controls = and i32 %register, -64
  %changes = xor i32 %controls, 8064
  %modes = zext i32 %changes to i64
  ret i64 %modes
}

define internal void @write_modes(i64 %modes) nounwind {
  %cell = alloca i32
  %changes = trunc i64 %modes to i32
  %register = xor i32 %changes, 8064
  store i32 %register, ptr %cell
  call void @llvm.x86.sse.ldmxcsr(ptr %cell)
  ret void
}
"""
_ARM = """
declare i64 @llvm.aarch64.get.fpcr()
declare void @llvm.aarch64.set.fpcr(i64)

define internal i64 @read_modes() nounwind {
  %modes = call i64 @llvm.aarch64.get.fpcr()
  ret i64 %modes
}

define internal void @write_modes(i64 %modes) nounwind {
  call void @llvm.aarch64.set.fpcr(i64 %modes)
  ret void
}
"""
_ELSEWHERE = """
define internal i64 @read_modes() nounwind { ret i64 0 }
define internal void @write_modes(i64) nounwind { ret void }
"""
# The modes are 0 by default. Writing them stalls the processor, so a thread that has those is left alone.
_SWITCHES = """
define internal i64 @enter_default_modes() nounwind {
entry:
  %earlier = call i64 @read_modes()
  %is_default = icmp eq i64 %earlier, 0
  br i1 %is_default, label %done, label %write
write:
  call void @write_modes(i64 0)
  br label %done
done:
  ret i64 %earlier
}

define internal void @restore_modes(i64 %earlier) nounwind {
entry:
  %is_default = icmp eq i64 %earlier, 0
  br i1 %is_default, label %done, label %write
write:
  call void @write_modes(i64 %earlier)
  br label %done
done:
  ret void
}
"""


def modes_text(processor: Processor) -> str:
    return (_X86 if processor.is_x86 else _ARM if processor.is_arm else _ELSEWHERE) + _SWITCHES
