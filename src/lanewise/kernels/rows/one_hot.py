"""`index(-1) == label` holds for one element of a row at most, so a vector tests the label once for all its own."""

from __future__ import annotations

from collections.abc import Mapping

from lanewise import ir
from lanewise.core.dtypes import S64, U32, U64
from lanewise.formula.evaluation import Evaluation
from lanewise.formula.lowering import INTEGERS
from lanewise.ir import Value
from lanewise.ir.exact import Exact
from lanewise.kernels.rows.spec import RowsSpec


class CellEvaluation(Evaluation):
    """The formula on one of a thread's vectors."""

    def __init__(self, spec: RowsSpec, given: Mapping[int, Value]) -> None:
        super().__init__(spec.computation, given)
        self._width = spec.shape.width
        self._counting = {position for position, each in spec.reads if each.pattern == "coordinate" and each.step == 1}

    def _compute(self, place: int) -> Value | Exact:
        hot = self._hot_element(place)
        return super()._compute(place) if hot is None else ir.vector(range(self._width), U32).equal(hot)

    def has_term(self, total: int) -> Value | None:
        """For `sum(where(index == label, x, 0))`, whether the vector holds the label. None for any other statistic."""
        statistic = self._steps[total]
        term = self._steps[statistic.operands[0]]
        if statistic.operation != "sum" or term.operation != "where":
            return None
        condition, _, otherwise = term.operands
        if self._steps[otherwise][:3] not in (("real", (), (0.0).hex()), ("integer", (), 0)):
            return None
        hot = self._hot_element(condition)
        return None if hot is None else hot < self._width

    def _hot_element(self, place: int) -> Value | None:
        """For such a comparison, where in the vector it holds; the vector's width if nowhere."""
        operation, operands, works_in, _ = self._steps[place]
        if operation != "equal" or works_in != INTEGERS:
            return None
        for index, label in operands, operands[::-1]:
            step = self._steps[index]
            if step.operation == "argument" and step.attribute in self._counting:
                if (wanted := self.bits(label, S64)).width > 1:
                    return None
                if all(self._integer(each).words[0].dtype is U32 for each in operands):  # what wraps lies past the edge
                    return ir.minimum(self.bits(label, U32) - self.bits(index, U32)[0], self._width)
                distance = wanted.bits_as(S64) - self.bits(index, S64).bits_as(S64)[0]
                return ir.minimum(distance.bits_as(U64), self._width).to(U32)
        return None
