"""Checks a job's result, and then times it beside a copy and its peers."""

from __future__ import annotations

import platform
import shlex
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from time import sleep
from typing import Any

import numpy as np
import torch

import lanewise as lw
from lanewise.bench import peers, tensors, timing
from lanewise.bench.report import Row
from lanewise.bench.workload import Call, Case, Job, Kind, Rival

_NOT_ZERO = 0x3C  # fills the copy's source: untouched pages would all be one page of zeros
_SETTLING_SECONDS = 0.02  # OpenMP's threads spin for milliseconds after their work, and would slow the next contender
_PeerTimer = tuple[str, bool, Callable[[], float]]  # a name, whether it sets the target, and what gives its time


@dataclass(frozen=True)
class Bench:
    """Measures jobs on one device. On any but CUDA the arrays are the host's, so OpenCL's times hold its transfers."""

    device: str
    batch_seconds: float = 0.01
    with_peers: bool = True
    with_compiled: bool = False  # torch.compile, JAX and the specialists too, which take seconds to prepare
    with_plain: bool = True  # the plain call too, which allocates its result

    @property
    def place(self) -> str:
        """torch's name for where the arrays live."""
        return self.device if self.device.startswith("cuda") else "cpu"

    @property
    def kind(self) -> Kind:
        """Whose workloads and targets apply."""
        return "cpu" if self.place == "cpu" else "gpu"

    def about(self) -> dict[str, str]:
        """What a reader needs to repeat a run."""
        is_host = self.place == "cpu"
        name = torch.cpu.get_capabilities()["cpu_name"] if is_host else torch.cuda.get_device_name(self.place)
        return {
            "command": shlex.join(["lanewise", *sys.argv[1:]]),
            "device": self.device,
            "hardware": f"{name}, {torch.get_num_threads()} threads" if is_host else name,
            "versions": f"Python {platform.python_version()}, NumPy {np.__version__}, torch {torch.__version__}",
        }

    def compile(self, jobs: Iterable[Job], threads: int = 1) -> None:
        """Fill the kernel cache, and run nothing. A job that fails here will say why when it is measured."""

        def plan(job: Job) -> None:
            with suppress(Exception), lw.use(self.device):
                call = job.case.call(*self._inputs(job, is_filled=False))
                lw.plan(call.function, *call.arguments, **call.keywords)

        with ThreadPoolExecutor(threads) as pool:
            pool.map(plan, [job for job in jobs if job.case.is_planned])

    def measure(self, job: Job) -> Row:
        """A wrong result or an error is the row's verdict, so that one fault does not cost a whole run."""
        row = Row(job.id, job.title, job.family, _describe(job), str(job.must), str(job.goal or ""))
        if self.place == "cpu":
            timing.keep_freed_pages()
        try:
            with lw.use(self.device), torch.cuda.device(-1 if self.place == "cpu" else self.place):
                self._fill_in(row, job)
        except Exception as error:
            row.verdict, row.notes = "ERROR", [*row.notes, f"{type(error).__name__}: {error}"[:500]]
        return row

    def time(self, call: Callable[[], object], in_graph: bool = False) -> float:
        if self.place == "cpu":
            sleep(_SETTLING_SECONDS * bool(self.batch_seconds))
            return timing.wall_time(call, self.batch_seconds)
        return (timing.graph_time if in_graph else timing.stream_time)(call, self.batch_seconds)

    def _inputs(self, job: Job, is_filled: bool = True) -> list[torch.Tensor]:
        return [tensors.make(wanted, self.place, job.offset, is_filled=is_filled) for wanted in job.case.inputs]

    def _fill_in(self, row: Row, job: Job) -> None:
        torch.manual_seed(0)
        case, inputs = job.case, self._inputs(job)
        call = case.call(*inputs)
        plain = partial(call.function, *call.arguments, **call.keywords)
        result = plain()
        out = {"out": result} if case.takes_out else {}
        planned, row.bytes = plain, case.traffic or tensors.byte_count([inputs, result])
        if case.is_planned:
            plan = lw.plan(call.function, *call.arguments, **call.keywords, **out)
            planned, row.plan = partial(plan, *_arrays(call), **out), str(plan)
        tensors.poison(result)
        returned = planned()
        if not _is_right(case, result if case.takes_out else returned, inputs):
            row.verdict = "WRONG"
            return
        row.time = self.time(planned, case.graph)
        row.copy = self._time_copy(row.bytes // 2, case.graph)
        if case.graph and self.place != "cpu":
            row.host = timing.host_time(planned)
        if self.with_plain and case.is_planned:
            row.plain = self.time(plain)
        for name, sets_target, time in self._peer_timers(case, inputs):
            try:
                (row.peers if sets_target else row.others)[name] = time()
            except Exception as error:
                row.notes.append(f"{name} did not run: {type(error).__name__}: {error}"[:200])
        row.verdict = _verdict(job, row.time, row.copy, min(row.peers.values(), default=None))

    def _time_copy(self, size: int, in_graph: bool) -> float:
        source, target = tensors.empty_bytes(size, self.place).fill_(_NOT_ZERO), tensors.empty_bytes(size, self.place)
        time = self.time(partial(target.copy_, source), in_graph)
        if self.place != "cpu":
            return time
        # The C library's copy bypasses the caches for large blocks, which torch's does not.
        pieces = [np.array_split(x.numpy(), torch.get_num_threads()) for x in (target, source)]
        return min(time, self.time(lambda: list(peers.thread_pool().map(np.copyto, *pieces))))

    def _peer_timers(self, case: Case, inputs: Sequence[torch.Tensor]) -> Iterator[_PeerTimer]:
        if not self.with_peers:
            return
        kind = self.place.partition(":")[0]
        for name in peers.EAGER[kind] + (peers.COMPILED[kind] if self.with_compiled else ()):
            if name in case.peers:
                yield name, True, partial(self._time_peer, name, case, inputs)
        for rival in case.rivals:
            if rival.kind in (None, self.kind) and (self.with_compiled or not rival.is_compiled):
                yield rival.name, rival.sets_target, partial(self._time_rival, rival, case, inputs)

    def _time_peer(self, name: str, case: Case, inputs: Sequence[torch.Tensor]) -> float:
        peer = peers.peer(name)
        call = peer.prepare(case, inputs)
        if isinstance(peer, peers.Jax):  # it has streams of its own
            return timing.wall_time(call, max(self.batch_seconds, 0.02), peer.jax.block_until_ready)
        return self.time(call, case.graph and isinstance(peer, peers.Torch))

    def _time_rival(self, rival: Rival, case: Case, inputs: Sequence[torch.Tensor]) -> float:
        call = rival.prepare(*inputs)
        if rival.is_checked:
            theirs, reference = (next(tensors.leaves(x)) for x in (call(), case.formula(peers.peer("torch"), *inputs)))
            if not tensors.matches(theirs, reference, is_exact=False):
                raise ValueError("its result differs from the reference")
        return self.time(call, case.graph)


def _arrays(call: Call) -> list[Any]:
    """The positional arguments that a plan takes again."""
    return [argument for argument in call.arguments if next(tensors.leaves(argument), None) is not None]


def _is_right(case: Case, result: Any, inputs: Sequence[torch.Tensor]) -> bool:
    reference = case.formula(peers.peer("torch"), *inputs)
    if callable(case.check):
        return case.check(result, reference, *inputs)
    return tensors.matches(result, reference, case.check == "exact")


def _verdict(job: Job, time: float, copy: float, peer: float | None) -> str:
    if job.goal and job.goal.holds(time, copy, peer):
        return "goal"
    return {True: "must", False: "MISS", None: "no peer"}[job.must.holds(time, copy, peer)]


def _describe(job: Job) -> str:
    inputs = job.case.inputs
    shapes = [f"{'x'.join(map(str, each.shape))} {each.dtype}" for each in inputs[: 4 if len(inputs) <= 4 else 1]]
    more = f" and {len(inputs) - len(shapes)} more" if len(inputs) > len(shapes) else ""
    return ", ".join(shapes) + more + (f", offset {job.offset}" if job.offset else "")
