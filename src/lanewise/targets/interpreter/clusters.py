"""What receive buffers do, for the blocks that run together, which are whole clusters."""

from __future__ import annotations

import numpy as np

from lanewise.ir import Value
from lanewise.targets.interpreter.arithmetic import Array
from lanewise.targets.interpreter.faults import Violation
from lanewise.targets.interpreter.memory import SharedMemory, pieces


class ReceiveBuffers:
    """All sends are run before the `receive` that follows them, so a byte that is missing then would never come."""

    def __init__(self, shared: SharedMemory, threads: Array, cluster_blocks: int) -> None:
        self._shared, self._threads, self._cluster_blocks = shared, threads, cluster_blocks
        self._arrivals = np.zeros(shared.data.size if cluster_blocks > 1 else 0, np.int32)  # for each byte
        self._open: list[Value] = []  # not yet received

    def receive_buffer(self, value: Value, active: Array | None) -> Array:
        self._open.append(value)
        return np.full((1, 1, 1), value.attribute[0], np.int64)

    def send(self, value: Value, active: Array | None, buffer: Array, index: Array, data: Array, rank: Array) -> None:
        is_sent = np.broadcast_to(True if active is None else active, self._threads.shape)[:, :, 0]
        threads, index, data, rank = (
            np.broadcast_to(each, (*is_sent.shape, each.shape[2]))[is_sent]
            for each in (self._threads, index, data, rank)
        )
        (start, room), size = value.operands[0].attribute, data.shape[1] * data.itemsize
        offsets = index.astype(np.int64) * data.itemsize
        _forbid(rank >= self._cluster_blocks, threads, "out of bounds: a send to a block beyond the cluster")
        _forbid(offsets > room - size, threads, f"out of bounds: a send beyond a receive buffer of {room} bytes")
        _forbid(offsets % size != 0, threads, f"misaligned: the address is no multiple of {size}")
        block_threads = self._threads.shape[1]
        receivers = threads - threads % (block_threads * self._cluster_blocks) + rank * block_threads
        starts = self._shared.locate(start + offsets, size, receivers)
        np.add.at(self._arrivals, starts + np.arange(size), 1)
        _forbid(
            self._arrivals[starts + np.arange(size)] > 1, threads, "race: two sends to one place in a receive buffer"
        )
        cells = pieces(self._shared.data, size)
        cells[starts.ravel()] = np.ascontiguousarray(data).view(cells.dtype).ravel()

    def receive(self, value: Value, active: Array | None, buffer: Array) -> None:
        if active is not None:
            is_missing = ~np.broadcast_to(active, self._threads.shape)
            _forbid(is_missing.reshape(-1, 1), self._threads.ravel(), "a receive that this thread does not reach")
        (start, size), firsts = value.operands[0].attribute, self._threads[:, 0]
        places = self._shared.locate(np.full_like(firsts, start), size, firsts) + np.arange(size)
        _forbid(self._arrivals[places] == 0, firsts, "a receive that never ends, since some bytes are not sent")
        self._open = [each for each in self._open if each is not value.operands[0]]

    def check_access(self, pointers: Array, size: int, threads: Array) -> None:
        """Of a block to its own shared memory."""
        for start, room in (buffer.attribute for buffer in self._open):
            is_inside = (pointers + size > start) & (pointers < start + room)
            _forbid(is_inside[:, None], threads, "race: an access to a receive buffer that was not received")

    @property
    def are_received(self) -> bool:
        return not self._open


def _forbid(is_wrong: Array, threads: Array, reason: str) -> None:
    """`is_wrong` has a row for each of the threads."""
    if is_wrong.any():
        raise Violation(reason, threads.flat[is_wrong.any(axis=1).argmax()])
