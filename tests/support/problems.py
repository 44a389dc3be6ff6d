"""Problems stated directly on views, for tests of the planners."""

from lanewise.core.promotion import NUMPY
from lanewise.formula.tracing import trace
from lanewise.problem import Problem, Selected, Typing

TYPING = Typing(NUMPY, {})


def sorting(axis, *inputs, **outputs):
    """An ascending sort of keys and perhaps values, with `Selected`'s fields as keywords."""
    formula = trace(lambda *given: given, len(inputs))
    return Problem(inputs[0].shape, formula, inputs, (Selected(axis, False, **outputs),), TYPING)
