"""A kernel finds the rows that its planner describes."""

from dataclasses import dataclass

import numpy as np
import pytest
from support.row_arrays import row_array, rows_of
from support.schedules import Guarded, run_schedule

from lanewise import ir
from lanewise.blocks.rows import CPU_READER, RowReader, open_row, valid_length
from lanewise.core.dtypes import S32, S64


@dataclass(frozen=True)
class CopyHeads:
    reader: RowReader

    def build(self, traits):
        with ir.building("copy_heads", traits) as builder:
            digits = self.reader.digits(ir.block_index().to(self.reader.dtype))
            source, target = open_row("source", S32, digits), open_row("target", S64, digits, is_dense=True)
            with ir.count(0, valid_length(S32, digits, S64)) as position:
                target.store(position, source.load(position))
        return builder.finish()


@pytest.mark.parametrize("device", ["interpreter", "cpu"])
@pytest.mark.parametrize("outer", [(), (4,), (3, 2), (2, 3, 4)])
def test_the_valid_part_of_every_row_is_found(device, outer):
    rng = np.random.default_rng(0)
    source = rng.integers(-99, 99, (5, *outer[::-1]), np.int32)[::-1].T
    lengths, target = rng.integers(-2, 8, (*outer, 1), np.int32), Guarded(source.shape, np.int64)
    expected, rows = np.where(np.arange(5) < lengths, source, target.array), rows_of(source)
    reader = CPU_READER if device == "cpu" else RowReader.of(rows)
    arrays = {"source": row_array(source, 0), "lengths": row_array(lengths, 1), "target": row_array(target.array, 2)}
    launch = ir.Launch(CopyHeads(reader), rows.count, reader.arguments(rows, arrays))
    run_schedule(device, ir.Schedule((launch,)), [source, lengths], [target.array], filled=False)
    assert np.array_equal(target.checked(), expected)
