"""What compressed-tensors stores for a layer of N rows and K columns, beside the layer's name.

fp8_row       weight (N, K) E4M3              weight_scale (N, 1)
fp8_128x128   weight (N, K) E4M3              weight_scale (N / 128, K / 128)
int4_g128     weight_packed (N, K / 8) int32  weight_scale (N, K / group), weight_shape (2,),
                                              and perhaps weight_zero_point (N / 8, K / group)
nvfp4         weight_packed (N, K / 2) uint8  weight_scale (N, K / 16) E4M3, weight_global_scale (1,)

4-bit integers are stored 8 higher than their signed values, the first in a word's lowest bits.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

import lanewise as lw

FORMATS = ("fp8_row", "fp8_128x128", "int4_g128", "nvfp4")
GROUPS = (16, 32, 64, 128, 256)

_PER_WORD = 8
_NVFP4_LARGEST = np.float32(448 * 6)  # of a scale, times that of an element
_NVFP4_LEAST_AMAX = np.float32(1e-30)  # as `lw.quantize` has it


@lw.fuse
def _plus_eight(words: Any) -> Any:
    """Adding 8 to a signed 4-bit number flips its highest bit."""
    return words ^ -0x77777778


@lw.fuse
def _magnitude(x: Any) -> Any:
    return lw.math.max(abs(x), None)


def largest_magnitude(weight: Any) -> float:
    return float(_magnitude(weight, dtype="f32").item())


@dataclass(frozen=True)
class Scheme:
    name: str
    group: int | None = None  # of int4
    has_zero_point: bool = False

    def __post_init__(self) -> None:
        if self.name not in FORMATS:
            raise lw.ArgumentError(f"unknown format {self.name!r:.40}; give one of: {' '.join(FORMATS)}")
        if self.name != "int4_g128" and (self.group is not None or self.has_zero_point):
            raise lw.ArgumentError(f"--group and --zero-point go with int4_g128, not with {self.name}")
        if self.group not in (None, *GROUPS):
            raise lw.ArgumentError(f"--group is {self.group}; give one of: {' '.join(map(str, GROUPS))}")

    @property
    def columns(self) -> int:
        """What a row's length must be a multiple of."""
        return {"fp8_row": 1, "nvfp4": 16}.get(self.name, self.group or 128)

    @property
    def has_global_scale(self) -> bool:
        return self.name == "nvfp4"

    @property
    def model_type(self) -> str | None:
        """The type that the model must run in, if only one works. compressed-tensors always decodes NVFP4 to bf16."""
        return "bfloat16" if self.name == "nvfp4" else None

    def check(self, layer: str, shape: tuple[int, ...]) -> None:
        if 0 in shape:
            raise lw.ShapeError(f"{layer} has a weight of shape {shape}, which is empty")
        if shape[1] % self.columns:
            fitting = [group for group in GROUPS if shape[1] % group == 0 and self.name == "int4_g128"]
            remedy = f"--group {fitting[-1]}" if fitting else "--format fp8_row"
            raise lw.ShapeError(
                f"{layer} has rows of {shape[1]}, but engines load {self.name} only in whole groups of {self.columns}; "
                f"try {remedy}, or --skip {layer.rpartition('.')[2]}"
            )

    def quantize(self, weight: Any, held_type: str, amax: float | None = None) -> lw.Quantized:
        """An engine rounds scales to `held_type`, so the elements are made for those. `amax` sets a global scale."""
        if amax is not None:
            scale = max(np.float32(amax), _NVFP4_LEAST_AMAX) / _NVFP4_LARGEST
            return lw.quantize(weight, self.name, tensor_scale=float(scale))  # type: ignore[no-any-return]
        options: dict[str, Any] = {"element": "u4", "zero_point": True} if self.has_zero_point else {}
        return lw.quantize(weight, lw.Format(self.name, group=self.group, scale_type=held_type, **options))  # type: ignore[no-any-return]

    def parts(self, q: lw.Quantized) -> dict[str, Any]:
        """Arrays, or row-major `lw.Tensor`s."""
        rows, columns = q.data.shape
        if self.name.startswith("fp8"):
            return {"weight": q.data, "weight_scale": q.scales}
        if self.has_global_scale:
            packed = lw.Tensor(q.data, (rows, columns // 2), None, "u8")
            reciprocal = np.reciprocal(np.full(1, float(q.tensor_scale), np.float32))
            return {"weight_packed": packed, "weight_scale": q.scales, "weight_global_scale": reciprocal}
        words = lw.Tensor(q.data, (rows, columns // _PER_WORD), None, "s32")
        parts = {"weight_packed": words, "weight_scale": q.scales, "weight_shape": np.array([rows, columns], np.int64)}
        if self.has_zero_point:
            return parts | {"weight_zero_point": _packed_down_columns(q.zero_points)}
        return parts | {"weight_packed": _plus_eight(words, dtype="s32")}

    def configuration(self, ignored: list[str]) -> dict[str, Any]:
        """The `quantization_config` of config.json. Engines quantise activations for FP8 products as they run."""
        eight_bits = {"num_bits": 8, "type": "float", "symmetric": True}
        activations: dict[str, Any] | None = None
        if self.name == "fp8_row":
            stored, weights = "float-quantized", eight_bits | {"strategy": "channel"}
            activations = eight_bits | {"strategy": "token", "dynamic": True}
        elif self.name == "fp8_128x128":
            stored, weights = "float-quantized", eight_bits | {"strategy": "block", "block_structure": [128, 128]}
            activations = eight_bits | {"strategy": "group", "group_size": 128, "dynamic": True}
        elif self.name == "nvfp4":
            stored, weights = "nvfp4-pack-quantized", {"num_bits": 4, "type": "float", "symmetric": True}
            weights |= {"strategy": "tensor_group", "group_size": 16, "scale_dtype": "torch.float8_e4m3fn"}
        else:
            stored, weights = "pack-quantized", {"num_bits": 4, "type": "int", "symmetric": not self.has_zero_point}
            weights |= {"strategy": "group", "group_size": self.columns}
        group = {"weights": weights | {"dynamic": False}, "input_activations": activations, "output_activations": None}
        return {
            "quant_method": "compressed-tensors",
            "quantization_status": "compressed",
            "format": stored,
            "config_groups": {"group_0": {"targets": ["Linear"], "format": stored, **group}},
            "ignore": ignored,
        }


def _packed_down_columns(zero_points: Any) -> lw.Tensor:
    """Eight rows to a word. That is a blocked layout of 4-bit elements, whose padding is zeros."""
    rows, groups = zero_points.shape
    return lw.Tensor(lw.reorder(zero_points, "Ab8a", dtype="u4"), (-(-rows // _PER_WORD), groups), None, "s32")
