"""The interpreter as a device."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from lanewise.core.dtypes import POINTER, SHARED_POINTER
from lanewise.core.errors import DeviceError
from lanewise.core.integers import round_up
from lanewise.core.traits import Traits
from lanewise.ir import MAX_BLOCKS, Launch, Schedule, Spec
from lanewise.targets.arguments import ArgumentLayout, PackedArguments, packed_offsets
from lanewise.targets.cache import count_compile
from lanewise.targets.device import Device, Footprint, Runner
from lanewise.targets.interpreter.accesses import Accesses
from lanewise.targets.interpreter.arithmetic import numpy_type
from lanewise.targets.interpreter.clusters import ReceiveBuffers
from lanewise.targets.interpreter.faults import KernelError
from lanewise.targets.interpreter.machine import Machine
from lanewise.targets.interpreter.memory import GlobalMemory, SharedMemory
from lanewise.targets.interpreter.program import Program, listing, prepare
from lanewise.targets.interpreter.races import Order, Shadow
from lanewise.targets.isolation import in_default_float_modes, isolated
from lanewise.targets.stats import counters, logged

_KEPT_KERNELS = 256
# Enough blocks run together to hide Python's cost an instruction, and few enough for their state to stay small.
_ELEMENTS_AT_ONCE = 1 << 17
_SHARED_BYTES_AT_ONCE = 1 << 22


class Interpreter(Device):
    """Runs the plans for a device of any traits on host arrays.

    Blocks that may wait for each other run `waiting_blocks` at a time, in order. With 1, each finds all earlier ones
    finished. With more, a look-back also meets blocks that are only half way, and must not wait for their end.
    """

    def __init__(self, name: str, traits: Traits, waiting_blocks: int = 1) -> None:
        self.name, self.traits, self._waiting_blocks = name, traits, waiting_blocks
        self.description = f"checks the plans for {traits.name}, slowly"
        self._program = lru_cache(_KEPT_KERNELS, typed=True)(self._prepare)

    @isolated
    def source(self, spec: Spec) -> str:
        return listing(spec.build(self.traits))

    def bind(self, schedule: Schedule, host_footprints: Sequence[Footprint] | None) -> Runner:
        if host_footprints is None:
            raise DeviceError("the interpreter takes host arrays only")
        programs = [self._program(launch.spec) for launch in schedule.launches]

        @in_default_float_modes
        def run(addresses: Sequence[Any], numbers: Sequence[float], stream: Any) -> None:
            counters.launches += len(programs)
            memory = GlobalMemory(addresses, host_footprints, schedule.scratch_bytes)
            with np.errstate(all="ignore"):
                for launch, program in zip(schedule.launches, programs):
                    self._launch(launch, program, memory, numbers)
            memory.write_back()

        return logged(run, self.name, schedule)

    @isolated
    def _prepare(self, spec: Spec) -> Program:
        count_compile(self, spec)
        return prepare(spec.build(self.traits))

    def _check_limits(self, launch: Launch, program: Program) -> None:
        name, threads, parameters, shared_bytes, cluster_blocks = program.signature
        argument_bytes = sum(each.dtype.bytes * each.count for each in parameters)
        for what, number, least, most in (
            ("blocks", launch.blocks, 1, MAX_BLOCKS),
            ("threads", threads, 1, self.traits.block_threads),
            ("blocks in a cluster", cluster_blocks, 1, self.traits.cluster_blocks),
            ("blocks beyond its last cluster", launch.blocks % cluster_blocks, 0, 0),
            ("shared bytes", shared_bytes + launch.shared_bytes, 0, self.traits.shared_bytes),
            ("argument bytes", argument_bytes, 0, self.traits.argument_bytes),
        ):
            if not least <= number <= most:
                raise KernelError(f"kernel {name} has {number} {what}, where {least} to {most} are allowed")

    def _launch(self, launch: Launch, program: Program, memory: GlobalMemory, numbers: Sequence[float]) -> None:
        # Unlike a CPU's thread, each block here starts with fresh shared memory.
        launch = launch._replace(arguments={**launch.arguments, "keeps_shared_memory": (0,)})
        self._check_limits(launch, program)
        name, threads, parameters, shared_bytes, cluster_blocks = program.signature
        shared_bytes += launch.shared_bytes
        packed = PackedArguments().add_arguments(ArgumentLayout(program.signature), launch).packer()
        filled, offsets = packed(memory.pointers, numbers, None), packed_offsets(program.signature)
        arguments = {
            name: np.frombuffer(filled, numpy_type(dtype), count, offsets[name]) for name, dtype, count, _ in parameters
        }
        order = Order(launch.blocks, threads, self.traits.warp_size)
        shadows = {POINTER: Shadow(memory.data.size, program.granules[POINTER], order)}
        at_once = min(_ELEMENTS_AT_ONCE // (threads * program.widest), _SHARED_BYTES_AT_ONCE // (shared_bytes + 1))
        at_once = round_up(self._waiting_blocks if program.is_coherent else max(at_once, 1), cluster_blocks)
        for first in range(0, launch.blocks, at_once):
            blocks = min(at_once, launch.blocks - first)
            numbered = np.arange(first * threads, (first + blocks) * threads).reshape(blocks, threads, 1)
            shared = SharedMemory(shared_bytes, first, blocks, threads)
            shadows[SHARED_POINTER] = Shadow(shared.data.size, program.granules[SHARED_POINTER], order)
            receive_buffers = ReceiveBuffers(shared, numbered, cluster_blocks)
            accesses = Accesses(memory, shared, receive_buffers, shadows, numbered)
            Machine(program, self.traits, arguments, numbered, accesses, order).run(program.steps)
            if not receive_buffers.are_received:
                raise KernelError(f"kernel {name} ends while other blocks may still send to its receive buffer")
