"""With the CPU planners' thresholds lowered, small problems take the paths of large ones."""

from contextlib import contextmanager

import pytest

from lanewise.kernels.concat.cpu import planner as concat_planner
from lanewise.kernels.copy import cutting
from lanewise.kernels.copy.cpu import plan, planner, tiling


@contextmanager
def as_if_large_on_cpu():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cutting, "SPLIT_ELEMENTS", 5000)
        for module in (planner, concat_planner):
            patch.setattr(module, "outgrows_cache", lambda *_: True)
        for module in (plan, concat_planner):
            patch.setattr(module, "LONG_RUN_BYTES", 128)
        for module in (tiling, concat_planner):
            patch.setattr(module, "TILE_BYTES", 1024)
            patch.setattr(module, "READ_BYTES", 128)
        patch.setattr(concat_planner, "RANGE_BYTES", 256)
        patch.setattr(tiling, "WRITTEN_BYTES", 128)
        patch.setattr(planner, "_MANY_TILES", 2)
        patch.setattr(planner, "shared_plan", planner.shared_plan.__wrapped__)  # its cache does not know of all this
        yield
