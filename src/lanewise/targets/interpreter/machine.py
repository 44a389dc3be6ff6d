"""Runs some blocks of a launch in lockstep. A thread that a branch or a loop has left behind is masked."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from lanewise.core.traits import Traits
from lanewise.targets.interpreter.accesses import Accesses
from lanewise.targets.interpreter.arithmetic import Array, function_of, pack_bits
from lanewise.targets.interpreter.faults import KernelError, Violation
from lanewise.targets.interpreter.program import Program, Step, describe
from lanewise.targets.interpreter.races import Order

MAX_ITERATIONS = 1 << 20
_ACCESSES = ("load", "store", "atomic", "copy_async", "await_copies")
_OF_CLUSTERS = ("receive_buffer", "send", "receive")


class Machine:
    """Each operation that needs state is the method `_run_NAME`, which takes the step and its operands' arrays."""

    def __init__(
        self,
        program: Program,
        traits: Traits,
        arguments: Mapping[str, Array],
        threads: Array,
        accesses: Accesses,
        order: Order,
    ) -> None:
        self._program, self._traits, self._arguments = program, traits, arguments
        self._threads, self._accesses, self._order = threads, accesses, order
        self._blocks = threads[:, 0, 0] // program.signature.threads
        self._values: list[Any] = [None] * program.value_count
        self._active: Array | None = None  # which threads run; None for all
        self._is_idle = False  # none does
        self._left: Array | None = None  # the threads that have left the innermost loop
        self._changes = 0  # counts what could make one turn of a loop differ from the last
        self._is_watching = False  # assignments are compared with what they replace

    def run(self, steps: list[Step]) -> None:
        values = self._values
        for step in steps:
            _, number, function, operands, dead, _ = step
            if function is None:
                values[number] = self._perform(step, [values[operand] for operand in operands])
                if self._is_idle:
                    return
            else:
                values[number] = function(*[values[operand] for operand in operands])
            for each in dead:
                values[each] = None

    def _perform(self, step: Step, operands: list[Array]) -> Any:
        operation = step.value.operation
        try:
            if operation in _ACCESSES:
                self._changes += operation != "load"
                return getattr(self._accesses, operation)(step.value, self._active, *operands)
            if operation in _OF_CLUSTERS:
                return getattr(self._accesses.receive_buffers, operation)(step.value, self._active, *operands)
            return getattr(self, f"_run_{operation}")(step, *operands)
        except Violation as violation:
            name, threads = self._program.signature[:2]
            block, thread = divmod(violation.thread, threads)
            place = f"kernel {name}, block {block}, thread {thread}, at `{describe(step.value)}`"
            raise KernelError(f"{violation} ({place})") from None

    def _forbid(self, is_wrong: Array, reason: str) -> None:
        if self._active is not None:
            is_wrong = is_wrong & self._active
        if is_wrong.any():
            raise Violation(reason, self._threads.flat[self._each_thread(is_wrong.any(axis=2, keepdims=True)).argmax()])

    def _each_thread(self, flags: Any) -> Array:
        return np.broadcast_to(flags, self._threads.shape)[:, :, 0]

    def _activate(self, active: Array | None) -> None:
        self._active = None if active is None or active.all() else active
        self._is_idle = self._active is not None and not self._active.any()

    def _among_active(self, condition: Array) -> Any:
        return condition if self._active is None else self._active & condition

    # Places and arguments

    def _run_block_index(self, step: Step) -> Array:
        return self._blocks.astype(np.uint32).reshape(-1, 1, 1)

    def _run_thread_index(self, step: Step) -> Array:
        return np.arange(self._threads.shape[1], dtype=np.uint32).reshape(1, -1, 1)

    def _run_parameter(self, step: Step, index: Array) -> Any:
        entries = self._arguments[step.value.attribute]
        self._forbid((index < 0) | (index >= entries.size), f"out of bounds: the argument has {entries.size} entries")
        return entries.take(index.astype(np.intp), mode="clip")

    def _run_shared_memory(self, step: Step) -> Array:
        start = step.value.attribute
        return np.full((1, 1, 1), self._program.signature.shared_bytes if start is None else start, np.int64)

    # Arithmetic with forbidden operands

    def _run_divide(self, step: Step, a: Array, b: Array) -> Any:
        self._forbid(b == 0, "an integer division by zero")
        return self._compute(step, a, b)

    _run_remainder = _run_divide

    def _run_lookup(self, step: Step, table: Array, indices: Array) -> Any:
        self._forbid((indices < 0) | (indices >= table.shape[2]), "out of bounds: a lookup beyond its table")
        return self._compute(step, table, indices)

    def _compute(self, step: Step, *operands: Array) -> Any:
        function = function_of(step.value)
        assert function is not None
        return function(*operands)

    # Variables and control

    def _run_variable(self, step: Step, first: Array) -> Array:
        return first

    _run_read = _run_variable

    def _run_assign(self, step: Step, old: Array, new: Array) -> None:
        if self._active is not None:
            new = np.where(self._active, new, old)
        self._changes += not self._is_watching or bool((new != old).any())
        self._values[step.operands[0]] = new

    def _run_when(self, step: Step, condition: Array) -> None:
        outer, left = self._active, self._left
        self._activate(self._among_active(condition))
        if not self._is_idle:
            self.run(step.body)
        if self._left is not left and self._left is not None:
            outer = ~self._left if outer is None else outer & ~self._left
        self._activate(outer)

    def _run_repeat(self, step: Step) -> None:
        outer = self._active, self._left, self._is_watching
        self._left = None
        for turn in range(1, MAX_ITERATIONS):
            self._is_watching = outer[2] or turn % 64 == 0
            changes = self._changes
            self.run(step.body)
            if self._is_idle or (self._is_watching and self._changes == changes):
                break
        if not self._is_idle:
            self._forbid(np.ones((1, 1, 1), np.bool_), "a loop that never ends")
        self._activate(outer[0])
        _, self._left, self._is_watching = outer

    def _run_leave_if(self, step: Step, condition: Array) -> None:
        leaving = self._among_active(condition)
        if leaving.any():
            self._changes += 1
            self._left = leaving if self._left is None else self._left | leaving
            self._activate(self._among_active(~condition))

    # Threads together

    def _arrived(self, size: int, what: str) -> Any:
        """Which runs of `size` threads are here, by block. Each must be here whole or not at all."""
        firsts = np.arange(0, self._threads.shape[1], size)
        if self._active is None:
            return np.ones((self._blocks.size, firsts.size), np.bool_)
        active = self._each_thread(self._active)
        arrived = np.logical_or.reduceat(active, firsts, axis=1)
        is_missing = arrived.repeat(size, axis=1)[:, : active.shape[1]] & ~active
        if is_missing.any():
            raise Violation(f"a {what} that this thread does not reach", self._threads.flat[is_missing.argmax()])
        return arrived

    def _warps_arrived(self, what: str) -> Any:
        if not self._traits.has_shuffles:
            self._arrived(self._threads.shape[1], what)
        return self._arrived(self._traits.warp_size, what)

    def _by_warps(self, array: Array, what: str) -> Array:
        """The array as (blocks, warps, lanes, width)."""
        if self._active is not None:
            self._warps_arrived(what)
        threads, lanes = self._threads.shape[1], self._traits.warp_size
        if threads % lanes:
            raise Violation(f"a {what} in a block that is not whole warps", self._threads.flat[0])
        if array.shape[1] != threads:
            array = array.repeat(threads, axis=1)
        return array.reshape(array.shape[0], -1, lanes, array.shape[2])

    def _run_shuffle(self, step: Step, value: Array, lane: Array) -> Array:
        lanes = self._traits.warp_size
        self._forbid(lane >= lanes, "out of bounds: a shuffle from a lane that does not exist")
        taken = np.take_along_axis(self._by_warps(value, "shuffle"), self._by_warps(lane % lanes, "shuffle"), axis=2)
        return taken.reshape(taken.shape[0], -1, value.shape[2])

    def _run_shuffle_xor(self, step: Step, value: Array) -> Any:
        taken = self._by_warps(value, "shuffle").take(np.arange(self._traits.warp_size) ^ step.value.attribute, axis=2)
        return taken.reshape(taken.shape[0], -1, value.shape[2])

    def _run_ballot(self, step: Step, condition: Array) -> Any:
        return pack_bits(self._by_warps(condition, "ballot")[..., 0]).repeat(self._traits.warp_size, axis=1)

    def _run_match(self, step: Step, value: Array) -> Any:
        digits = self._by_warps(value, "match") & (1 << step.value.attribute) - 1
        return pack_bits(digits == digits.swapaxes(2, 3)).reshape(digits.shape[0], -1, 1)

    def _run_warp_barrier(self, step: Step) -> None:
        times = self._order.warp_barrier[self._blocks[0] : self._blocks[-1] + 1]
        times[self._warps_arrived("warp barrier")] = self._order.tick()

    def _run_barrier(self, step: Step) -> None:
        self._order.barrier[self._blocks[self._arrived(self._threads.shape[1], "barrier")[:, 0]]] = self._order.tick()

    def _run_fence(self, step: Step) -> None:
        blocks = self._blocks if self._active is None else self._blocks[self._each_thread(self._active).any(axis=1)]
        self._order.fence[blocks] = self._order.tick()

    def _run_prefetch(self, step: Step, pointer: Array) -> None:
        """A hint, which changes nothing."""
