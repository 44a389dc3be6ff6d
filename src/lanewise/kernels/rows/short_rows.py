"""The tile for rows that are only reduced, and are so short that what a thread does once counts."""

from __future__ import annotations

from lanewise.core.integers import ceil_divide, ceil_power_of_two
from lanewise.core.traits import Traits
from lanewise.ir import VECTOR_BYTES
from lanewise.kernels.rows.spec import TileShape
from lanewise.kernels.rows.tiling import Demand
from lanewise.problem.scaling import WHOLE

_LONGEST = 127  # columns. On an H100, sums of rows of 17 took 0.98 times a copy's time, and 1.18 in the usual tile.
_MOST_VECTORS = 4  # of a thread
_THREADS = 256


def choose_shape(demand: Demand, traits: Traits) -> TileShape | None:
    """As few threads as will hold a row whose last vector is cut. None for other rows."""
    width, length = max(VECTOR_BYTES // demand.widest_bytes, 4), demand.extents[1]
    is_of_rows = not demand.is_crossed and set(demand.spans) == {(1, WHOLE)}
    if traits.kind == "cpu" or not (is_of_rows and width < length <= _LONGEST and length % width):
        return None
    vectors = ceil_divide(length, width)
    across = ceil_power_of_two(ceil_divide(vectors, _MOST_VECTORS))
    return TileShape(width, ceil_divide(vectors, across), 1, across, min(_THREADS, traits.block_threads) // across)
