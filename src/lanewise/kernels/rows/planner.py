"""The entry point. What one launch cannot do is settled here: by scratch copies, earlier launches, or splitting."""

from __future__ import annotations

from collections.abc import Sequence

from lanewise.core.dtypes import F32, S64, U32, UNPACKED, DType
from lanewise.core.errors import LimitError
from lanewise.core.integers import round_up
from lanewise.core.traits import Traits
from lanewise.core.view import ALIGNMENT, SCRATCH, View, row_major_strides, strided
from lanewise.formula.typed import IDENTITY, typed_formula
from lanewise.ir import Launch, Schedule
from lanewise.kernels.copy.planner import plan_copy, plan_zeros
from lanewise.kernels.rows import seams, tiling
from lanewise.kernels.rows.launch import Draft, Relay, grouped_axes
from lanewise.kernels.rows.problem import GroupProblem, Output, Statistic
from lanewise.kernels.rows.work import Work, strides_of


def plan_groups(problem: GroupProblem, traits: Traits) -> Schedule:
    """The shape has no extent of 0."""
    while len(problem.outputs[0].view.shape) < 2:  # so that a row is never the whole tensor
        problem = problem.with_leading_axis()
    planner = _planned(problem, traits, 0)
    if planner.lent_bytes:
        planner = _planned(problem, traits, planner.lent_bytes)
    return Schedule(tuple(planner.launches), planner.scratch_bytes)


def _planned(problem: GroupProblem, traits: Traits, reserved: int) -> _Planner:
    planner = _Planner(traits, reserved)
    inputs = tuple(map(planner.plain_input, problem.inputs))
    planner.plan(Work(problem.computation, inputs, problem.numbers, problem.outputs[0].view.shape, problem.outputs), {})
    return planner


class _Planner:
    def __init__(self, traits: Traits, reserved: int) -> None:
        self._traits = traits
        self.launches: list[Launch] = []
        self.scratch_bytes = reserved
        self.lent_bytes = 0  # the most that a plain map has used, from the start of the scratch

    def _scratch(self, dtype: DType, shape: tuple[int, ...], like: View | None = None) -> View:
        """A dense array whose axes lie in the order of another's."""
        order = list(range(len(shape)))
        if like is not None:
            order.sort(key=lambda axis: -abs(strides_of(like)[axis]))
        strides = dict(zip(order, row_major_strides([shape[axis] for axis in order])))
        offset = self.scratch_bytes // dtype.bytes
        view = strided(dtype, shape, [strides[axis] for axis in range(len(shape))], SCRATCH, 0, offset)
        self.scratch_bytes += round_up(view.size * dtype.bytes, ALIGNMENT)
        return view

    def _copy(self, source: View, destination: View) -> None:
        self._add_map(plan_copy(source, destination, self._traits))

    def _add_map(self, schedule: Schedule) -> None:
        self.lent_bytes = max(self.lent_bytes, round_up(schedule.scratch_bytes, ALIGNMENT))
        self.launches += schedule.launches

    def plain_input(self, view: View) -> View:
        """The kernel reads strided arrays of whole bytes."""
        if view.strides is not None and view.dtype.bits > 4:
            return view
        copy = self._scratch(UNPACKED.get(view.dtype, view.dtype), view.shape)
        self._copy(view, copy)
        return copy

    def plan(self, work: Work, known: dict[Statistic, View]) -> None:
        """`known` collects the statistics that launches have left in scratch."""
        for statistic in work.statistics(known):
            if statistic.is_of_tensor and statistic not in known and not work.goals:
                self._reduce_tensor(work, statistic, known)
        if blocked := [output for output in work.outputs if output.view.strides is None]:
            return self._by_way_of_scratch(work, blocked[0], known)
        if len(grouped_axes(work.statistics(known))) > 2:
            return self._split(work, known)
        draft = self._settled(work, known)
        if draft.has_conflict:
            return self._split(work, known)
        zeros = None
        if draft.may_relay:
            draft, zeros = self._relaying(work, draft, known)
        for output, access in zip(work.outputs, draft.accesses.results()):
            # A CPU has no tile that turns rows into columns, but its plain maps do.
            is_slow = access.pattern == "scattered" and draft.is_crossed and output.view.slot != SCRATCH
            if is_slow or not (access.alignment or draft.seam_count(access)):
                return self._by_way_of_scratch(work, output, known)
            if not access.alignment:
                draft.seams[access.view] = self._scratch(S64, (draft.seam_count(access),))
        if zeros is not None:
            self._add_map(plan_zeros(zeros, self._traits))
        self.launches.append(draft.launch())
        for column, entries in draft.seams.items():
            self.launches.append(seams.closing(entries, work.outputs[column - len(work.inputs)].view))

    def _relaying(self, work: Work, draft: Draft, known: dict[Statistic, View]) -> tuple[Draft, View]:
        """The draft that relays what this one would walk, and the scratch that must start as zeros."""
        ((statistic, (mode, _)),) = draft.walks.items()
        table = self._scratch(F32, statistic.grid(work.shape))
        arrivals = self._scratch(U32, (table.size,))
        zeros = strided(U32, (arrivals.offset + arrivals.size - table.offset,), slot=SCRATCH, offset=table.offset)
        relay = Relay(statistic, mode, arrivals)
        return Draft(work, known | {statistic: table.spread(work.shape)}, self._traits, relay), zeros

    def _settled(self, work: Work, known: dict[Statistic, View]) -> Draft:
        """The draft, once the rows and columns that it should not walk have been reduced."""
        while True:
            draft = Draft(work, known, self._traits)
            awkward = [each for each in draft.walks if draft.is_awkward(each) and each not in dict(work.goals)]
            if not awkward or draft.may_relay:
                return draft
            if len(awkward) == 2 and all(each.kind == "amax" for each in awkward):
                # Whole rows and whole columns: one reading gives each square's part of both.
                found = self._reduce_in_parts(work, awkward, tiling.SQUARE, known)
            else:
                found = [self._reduce_axis(work, awkward[0], known)]
            known |= {statistic: view.spread(work.shape) for statistic, view in zip(awkward, found)}

    def _reduce_tensor(self, work: Work, statistic: Statistic, known: dict[Statistic, View]) -> None:
        parts = self._scratch(work.computation.register, (tiling.PARTS_PER_PROCESSOR * self._traits.processors,))
        draft = self._settled(work.towards({statistic: parts}), known)
        self.launches.append(draft.launch())
        known[statistic] = parts.slice(0, 0, draft.groups)

    def _reduce_axis(self, work: Work, statistic: Statistic, known: dict[Statistic, View]) -> View:
        """Leave the statistic of whole rows or columns in scratch."""
        result = self._scratch(work.computation.register, statistic.grid(work.shape))
        draft = self._settled(work.towards({statistic: result}), known)
        if draft.is_too_long(statistic):
            return self._reduce_in_parts(work, [statistic], tiling.PART_SPANS[draft.walks[statistic][0]], known)[0]
        self.launches.append(draft.launch())
        return result

    def _reduce_in_parts(
        self, work: Work, statistics: Sequence[Statistic], span: int, known: dict[Statistic, View]
    ) -> list[View]:
        """One launch reduces parts of this length, and later ones finish each statistic."""
        register = work.computation.register
        identity = typed_formula(IDENTITY, (register,), (register,))
        partials = [whole._replace(spans=tuple(each or span for each in whole.spans)) for whole in statistics]
        parts = {partial: self._scratch(register, partial.grid(work.shape)) for partial in partials}
        self.plan(work.towards(parts), known)
        return [
            self._reduce_axis(Work(identity, (view,), (), view.shape), statistic._replace(step=0), {})
            for statistic, view in zip(statistics, parts.values())
        ]

    def _by_way_of_scratch(self, work: Work, output: Output, known: dict[Statistic, View]) -> None:
        view = output.view
        like = max(work.inputs, key=lambda each: (sum(map(bool, strides_of(each))), each.dtype.bits))
        copy = self._scratch(UNPACKED.get(view.dtype, view.dtype), view.shape, like)
        outputs = tuple(output._replace(view=copy) if each is output else each for each in work.outputs)
        self.plan(work._replace(outputs=outputs), known)
        self._copy(copy, view)

    def _split(self, work: Work, known: dict[Statistic, View]) -> None:
        """One quantised output first. Plain ones come last, because they may overwrite an input."""
        first, *others = sorted(work.outputs, key=lambda output: output.recipe is None)
        if not others:  # a block, and the formula's rows along a third axis
            raise LimitError("a format whose groups span two axes can follow row statistics only if one is the last")
        self.plan(work._replace(outputs=(first,)), known)
        self.plan(work._replace(outputs=tuple(others)), known)
