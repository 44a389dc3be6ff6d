"""Planning statistics along any axes: pass by pass, each of which leaves a smaller problem."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol, TypeAlias

from lanewise.blocks.scratch import Scratch
from lanewise.core.dtypes import DType
from lanewise.core.traits import Traits
from lanewise.core.view import View
from lanewise.formula.tracing import Step
from lanewise.kernels.rows.folding import fold_of, folded
from lanewise.kernels.rows.launch import Candidate
from lanewise.kernels.rows.passes import Pass, Passes
from lanewise.kernels.rows.persistent import PersistentCandidate
from lanewise.kernels.rows.persistent_tiling import Shares
from lanewise.kernels.rows.rewriting import resized, restricted, simplified, with_axis
from lanewise.kernels.rows.statistics import Axes, Output
from lanewise.kernels.rows.subproblem import Subproblem, may_be_same, strides_of
from lanewise.kernels.temporaries import Temporaries

Allocate: TypeAlias = Callable[[DType, Sequence[int], str, Sequence[int]], View]


class Launcher(Protocol):
    """What plans a single pass."""

    def plan_held(self, problem: Subproblem) -> None:
        """Of a problem whose statistics lie along one axis, as do its reduced results."""

    def plan_maps(self, problem: Subproblem) -> None:
        """Of a problem without statistics."""

    def launch(self, candidate: Candidate) -> None: ...


def _imagined(dtype: DType, shape: Sequence[int], purpose: str, order: Sequence[int]) -> View:
    """A temporary for a launch that is only being tried."""
    return Scratch().array(dtype, shape, order)


class AxesPlanner:
    def __init__(self, launcher: Launcher, temporaries: Temporaries, traits: Traits) -> None:
        self._launcher, self._temporaries, self._traits = launcher, temporaries, traits

    def plan(self, problem: Subproblem) -> None:
        problem = simplified(problem)
        if not (problem.computation.formula.has_statistics or any(output.recipe for output in problem.outputs)):
            return self._launcher.plan_maps(problem)
        passes = Passes(problem)
        choice = next((each for each in passes.choices() if self._is_possible(problem, passes, each)), None)
        # Without one, no statistic that could come first has all the axes. Alone, it is a problem with fewer.
        kept = _temporaries(problem, passes, choice.kept if choice else [min(passes.axes)], self._temporaries.array)
        if choice is None:
            self.plan(restricted(problem, kept))
        elif choice.running:
            self._plan_running(problem, passes, choice, choice.outputs + kept)
        else:
            self._launcher.plan_held(restricted(problem, choice.outputs + kept) if choice.later else problem)
        if later := choice.later if choice else problem.outputs:
            self.plan(restricted(problem, later, {output.step: output.view for output in kept}))

    def _is_possible(self, problem: Subproblem, passes: Passes, choice: Pass) -> bool:
        kept = _temporaries(problem, passes, choice.kept, _imagined)
        if not (choice.outputs or kept):
            return False
        if choice.later:
            reads = restricted(problem, choice.later, {output.step: output.view for output in kept}).arrays
            if any(may_be_same(output.view, view) for output in choice.outputs for view in reads):
                return False
        if not choice.running:
            return True
        groups = [statistic for output in choice.outputs for statistic in output.statistics]
        if any(
            axis - len(problem.shape) != passes.innermost or not choice.down for each in groups for axis in each.axes
        ):
            return False
        if any(output.view.strides is None or output.view.padded != problem.shape for output in choice.outputs):
            return False
        return self._with_partials(problem, passes, choice, choice.outputs + kept, Shares(1, 1), _imagined)[
            0
        ].is_possible

    def _plan_running(self, problem: Subproblem, passes: Passes, choice: Pass, outputs: list[Output]) -> None:
        """One launch, if its blocks see all of each total. Otherwise they leave partial results for later ones."""
        trial, _ = self._with_partials(problem, passes, choice, outputs, Shares(1, 1), _imagined)
        shares = trial.shares
        may_fold = trial.only_runs and not choice.across
        if may_fold and choice.down and (fold := fold_of(trial.problem, choice.down, self._traits)) > 1:
            return self._plan_folded(problem, passes, choice, outputs, fold)
        if shares.parts == 1 and all(passes.axes[place] <= {choice.down, choice.across} for place in choice.running):
            whole = PersistentCandidate(restricted(problem, outputs), choice.down, self._traits)
            if whole.is_possible and whole.shares.parts == 1 and (whole.shares.panels == 1 or not choice.across):
                return self._launcher.launch(whole)
        candidate, partials = self._with_partials(problem, passes, choice, outputs, shares, self._temporaries.array)
        assert candidate.shares == shares
        self._launcher.launch(candidate)
        self._finish(problem, passes, choice, outputs, partials)

    def _plan_folded(self, problem: Subproblem, passes: Passes, choice: Pass, outputs: list[Output], fold: int) -> None:
        assert choice.down
        rows = {choice.down: fold + bool(problem.shape[choice.down] % fold)}
        partials = {
            place: _array(problem, place, rows, problem.order(), "partial results", self._temporaries.array)
            for place in choice.running
        }
        totals = [Output(place, view, axes=frozenset(rows)) for place, view in partials.items()]
        for part in folded(_leaving(problem, passes, choice, outputs, totals), choice.down, fold):
            self.plan(part)
        self._finish(problem, passes, choice, outputs, partials)

    def _finish(
        self, problem: Subproblem, passes: Passes, choice: Pass, outputs: list[Output], partials: Mapping[int, View]
    ) -> None:
        # Larger results first, since a smaller one may overwrite an input of theirs.
        for axes in sorted(dict.fromkeys(passes.axes[place] for place in choice.running), key=len):
            own = [output for output in outputs if output.axes == axes and _is_total(output, passes, choice)]
            shape = next(view.shape for place, view in partials.items() if passes.axes[place] == axes)
            self.plan(resized(restricted(problem, own, partials=partials), shape))

    def _with_partials(
        self,
        problem: Subproblem,
        passes: Passes,
        choice: Pass,
        outputs: Sequence[Output],
        shares: Shares,
        allocate: Allocate,
    ) -> tuple[PersistentCandidate, Mapping[int, View]]:
        """The launch that leaves partial results in place of the running totals, and their temporaries."""
        partials, totals = dict[int, View](), list[Output]()
        for place in choice.running:
            pairs = (choice.down, shares.parts), (choice.across, shares.panels)
            counts = {axis: count for axis, count in pairs if axis is not None and axis in passes.axes[place]}
            # Partial rows lie one below the other, and the partial results of a single total side by side.
            others = [axis for axis in problem.order() if axis not in counts]
            order = [*others, *counts] if choice.across in counts else [*counts, *others]
            view = partials[place] = _array(problem, place, counts, order, "partial results", allocate)
            for axis in counts:  # the kernel indexes these axes by block
                view = with_axis(view, axis, problem.shape[axis], strides_of(view)[axis])
            totals.append(Output(place, view, axes=frozenset(counts)))
        return PersistentCandidate(
            _leaving(problem, passes, choice, outputs, totals), choice.down, self._traits
        ), partials


def _leaving(
    problem: Subproblem, passes: Passes, choice: Pass, outputs: Sequence[Output], partials: list[Output]
) -> Subproblem:
    """The subproblem with these partial results in place of the outputs that are made of running totals."""
    changed: dict[int, Step] = {}
    for output in partials:
        step = problem.computation.formula.steps[output.step]
        operation = "sum" if step.operation == "mean" else step.operation
        changed[output.step] = step._replace(operation=operation, axes=tuple(sorted(output.axes)))
    others = [output for output in outputs if not _is_total(output, passes, choice)]
    return restricted(problem, others + partials, changed=changed)


def _is_total(output: Output, passes: Passes, choice: Pass) -> bool:
    return not passes.needed_by([output.step]).isdisjoint(choice.running)


def _temporaries(problem: Subproblem, passes: Passes, places: Sequence[int], allocate: Allocate) -> list[Output]:
    """The outputs that leave these statistics in temporaries."""
    outputs = []
    for place in places:
        axes: Axes = passes.constant_along(place)
        view = _array(problem, place, dict.fromkeys(axes, 1), problem.order(), "a statistic", allocate)
        outputs.append(Output(place, view.spread(problem.shape), axes=axes))
    return outputs


def _array(
    problem: Subproblem, place: int, extents: Mapping[int, int], order: Sequence[int], purpose: str, allocate: Allocate
) -> View:
    """For a statistic. It has the problem's shape but for these extents."""
    rank = len(problem.shape)
    shape = [extents.get(axis, problem.shape[axis]) for axis in range(-rank, 0)]
    return allocate(problem.computation.statistic_type(place), shape, purpose, [axis + rank for axis in order])
