"""Where the scales of a quantised array lie, in each of the layouts that GEMMs read."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

from lanewise.arrays.strides import with_strides
from lanewise.arrays.tensor import Tensor
from lanewise.core.dtypes import S32, U8
from lanewise.core.errors import DTypeError, LayoutError, ShapeError
from lanewise.core.integers import ceil_divide, round_up
from lanewise.core.layout import Layout, plain_layout
from lanewise.core.stored import restores
from lanewise.core.view import Digit, View, row_major_strides
from lanewise.ops.formats import Format, Quantized
from lanewise.ops.lookups import retyped
from lanewise.problem.scaling import Table, grid_of

_TMA_ROWS = 4  # a column of f32 must start on a multiple of 16 bytes
_CUBLAS_COLUMNS = 4  # and so must a row of a matrix's block scales
_SWIZZLE_TILE = (128, 4)


class ScaleArray:
    """The scales of one format for one shape, or its zero points.

    The padded layouts see them as a matrix. Its columns are the last axis for `tma`, and the format's axis for the
    others; its rows are all other axes. With `per_matrix`, the axes before the last two count matrices instead.
    """

    def __init__(self, format: Format, shape: tuple[int, ...], *, of_zero_points: bool = False) -> None:
        self.spans = format._spans(shape)
        self.grid = grid = grid_of(shape, self.spans)
        self._layout = format.scale_layout if shape else "row_major"
        self.hides_rows = self._layout in ("tma", "packed_e8m0")  # of padding, which `visible` leaves out
        self._scale_type = format._recipe.zero_point_type if of_zero_points else format._recipe.scale_type
        self._axis = (-1 if self._layout == "tma" else format.axis) % max(len(shape), 1)
        is_stacked = format.per_matrix and format.group != "tensor" and self._layout not in ("row_major", "cublas")
        self._stack = grid[:-2] if is_stacked else ()
        if any(span != 1 for span in self.spans[: len(self._stack)]):
            raise ShapeError(f"scales for each matrix need groups within the last two axes of {shape}")
        self._leading = self._without_axis(grid)[len(self._stack) :]
        self._rows, self._columns = prod(self._leading), prod(grid[self._axis : self._axis + 1])
        self.dtype = S32 if self._layout == "packed_e8m0" else self._scale_type
        self._stored_columns = ceil_divide(self._columns, 4) if self._layout == "packed_e8m0" else self._columns

    def _without_axis(self, entries: Sequence[int]) -> tuple[int, ...]:
        return (*entries[: self._axis], *entries[self._axis + 1 :])

    def _row_stride(self, view: View) -> int | None:
        """Of an array of the data's rank, whose columns lie along the format's axis."""
        assert view.strides is not None
        return _merged_stride(self._without_axis(view.shape), self._without_axis(view.strides))

    def _last_axis_first(self, rank: int) -> Layout:
        return plain_layout((*range(len(self._stack)), rank - 1, *range(len(self._stack), rank - 1)))

    @property
    def storage(self) -> tuple[tuple[int, ...], Layout | None]:
        """The shape and layout of a new array, padding included."""
        if self._layout == "swizzled_128x4":
            return (*self._stack, prod(map(round_up, (self._rows, self._columns), _SWIZZLE_TILE))), None
        if self.hides_rows:
            shape = [*self._stack, round_up(self._rows, _TMA_ROWS), self._stored_columns]
            return tuple(shape), self._last_axis_first(len(shape))
        rank = len(self.grid)
        if self._layout == "cublas":
            shape = list(self.grid)
            shape[self._axis] = round_up(self._columns, _CUBLAS_COLUMNS)
            return tuple(shape), plain_layout((*self._without_axis(range(rank)), self._axis))
        return self.grid, self._last_axis_first(rank) if self._layout == "col_major" else None

    def visible(self, stored: Any) -> Any:
        """A new array as the caller gets it. An lw.Tensor cannot be sliced, so it keeps its rows of padding."""
        if isinstance(stored, Tensor):
            return stored
        rows = stored[..., : self._rows, :]
        return rows if len(self._leading) == 1 else rows.reshape((*self._leading, self._stored_columns))

    def check(self, view: View, name: str) -> None:
        """An array of the caller's. Outside the tiled layouts it may have any strides, and bytes may stand for FP8."""
        if view.dtype is not self.dtype and not (view.dtype is U8 and self.dtype.is_float and self.dtype.bits == 8):
            raise DTypeError(f"{name} has type {view.dtype}, but in this format they are stored as {self.dtype}")
        if view.strides is None:
            raise LayoutError(f"{name} must be a strided array, not a blocked one")
        if view.lookup and self._layout not in ("row_major", "col_major"):
            raise LayoutError(f"{name} is indexed, which needs row_major or col_major scales, not {self._layout}")
        shapes, stack = [self.storage[0], self.grid], len(self._stack)
        if self._layout == "packed_e8m0":
            shapes[1:] = [(*self._stack, *rows, self._stored_columns) for rows in ((self._rows,), self._leading)]
        elif self._layout == "swizzled_128x4":
            shapes[1:] = [view.shape] if view.size == prod(shapes[0]) else []
        elif self._layout == "cublas":
            del shapes[1:]
        if view.shape not in shapes and not view.size == prod(self.grid) == prod(shapes[0]) == 1:
            raise ShapeError(f"{name} has shape {view.shape}, but {self._layout} scales have shape {shapes[-1]} here")
        if self._layout == "swizzled_128x4" and _merged_stride(view.shape, view.strides) not in (0, 1):
            raise LayoutError(f"{name} must be contiguous to hold swizzled scales")
        if self._layout == "packed_e8m0" and _merged_stride(view.shape[stack:-1], view.strides[stack:-1]) is None:
            raise LayoutError(f"the rows of {name} must be evenly spaced to hold packed scales")
        if self._layout == "cublas" and self._row_stride(view) is None:
            raise LayoutError(f"the rows of {name} must be evenly spaced to hold cublas scales")
        if self.hides_rows and _merged_stride(view.shape[:stack], view.strides[:stack]) is None:
            raise LayoutError(f"the matrices of {name} must be evenly spaced")

    def table(self, view: View) -> Table:
        view = retyped(view, self._scale_type)
        assert view.strides is not None
        if self._layout in ("row_major", "col_major") or (self._layout == "tma" and view.shape != self.storage[0]):
            return Table.of(view, len(self.grid))
        rows, columns, stack, offset = self._rows, self._columns, len(self._stack), view.offset
        digits: tuple[tuple[Digit, ...], ...]
        if self._layout == "swizzled_128x4":
            padded = tuple(map(round_up, (rows, columns), _SWIZZLE_TILE))
            digits = ((32, 16), (4, 4), (padded[0] // 128, 128 * padded[1])), ((4, 1), (padded[1] // 4, 512))
            apart = prod(padded)
        elif self._layout == "cublas":
            across = view.shape[self._axis], view.strides[self._axis]
            digits, padded, apart = (((rows, self._row_stride(view) or 0),), (across,)), (rows, across[0]), 0
        else:
            count, down = prod(view.shape[stack:-1]), _merged_stride(view.shape[stack:-1], view.strides[stack:-1]) or 0
            across, apart = (
                (view.shape[-1], view.strides[-1]),
                _merged_stride(view.shape[:stack], view.strides[:stack]) or 0,
            )
            digits, padded = (((count, down),), (across,)), (count, columns)
            if self._layout == "packed_e8m0":  # in bytes
                digits = ((count, 4 * down),), ((4, 1), (across[0], 4 * across[1]))
                padded, apart, offset = (count, 4 * across[0]), 4 * apart, 4 * offset
        row_numbers = [0] * stack + list(row_major_strides(self._leading))
        row_numbers.insert(self._axis, 0)
        coordinates = [tuple(row_numbers), tuple(int(axis == self._axis) for axis in range(len(self.grid)))]
        shape: tuple[int, ...] = rows, columns
        if stack:
            count = prod(self._stack)
            shape, padded, digits = (count, *shape), (count, *padded), (((count, apart),), *digits)
            coordinates.insert(0, (*row_major_strides(self._stack), 0, 0))
        matrices = view._replace(shape=shape, digits=digits, padded=padded, starts=(0,) * len(shape), offset=offset)
        return Table(matrices, tuple(coordinates))


def _merged_stride(shape: tuple[int, ...], strides: tuple[int, ...]) -> int | None:
    """The one stride of these axes taken as one, 0 if they hold at most one element, or None if there is none."""
    moving = [(extent, stride) for extent, stride in zip(shape, strides) if extent > 1]
    if not moving or 0 in shape:
        return 0
    dense = row_major_strides([extent for extent, _ in moving])
    return moving[-1][1] if all(stride == step * moving[-1][1] for (_, stride), step in zip(moving, dense)) else None


@restores("Quantized")
def _restore(
    data: Any,
    scales: Any,
    format: Format,
    tensor_scale: Any,
    data_strides: Any,
    scale_strides: Any,
    is_padded: bool,
    zero_points: Any = None,
    zero_point_strides: Any = None,
) -> Quantized:
    data, scales = with_strides(data, data_strides), with_strides(scales, scale_strides)
    if not is_padded:
        return Quantized(data, scales, format, tensor_scale, with_strides(zero_points, zero_point_strides))
    visible = ScaleArray(format, tuple(data.shape)).visible(scales)
    return Quantized._with_padding(data, visible, scales, format, tensor_scale)
