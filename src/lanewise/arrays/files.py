"""safetensors files of NumPy arrays, written whole or not at all."""

from __future__ import annotations

import os
import shutil
from math import prod
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from lanewise.core.errors import ArgumentError, DTypeError

Arrays: TypeAlias = dict[str, "np.ndarray[Any, Any]"]

TYPES = {
    **{f"{kind.upper()}{8 * size}": np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)},
    **{f"F{8 * size}": np.dtype(f"f{size}") for size in (2, 4, 8)},
    "BOOL": np.dtype(bool),
    "C64": np.dtype(np.complex64),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    "F8_E8M0": np.dtype(ml_dtypes.float8_e8m0fnu),
}


def write(path: Path, arrays: Arrays, metadata: dict[str, str]) -> None:
    """The arrays are row-major. The file takes the place of an earlier one only once it is on the disk."""
    path = path.resolve()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {path.parent}")
    if path.exists() and not path.is_file():
        raise ArgumentError(f"cannot write {path}: it exists, and is no ordinary file")
    with TemporaryDirectory(prefix=".lanewise-", dir=path.parent) as folder:
        new, ordinary = Path(folder, "new"), Path(folder, "ordinary")
        try:
            save_file(arrays, new, metadata)
        except SafetensorError as error:
            raise OSError(f"cannot write {path}: {error}") from None
        with new.open("r+b") as file:
            os.fsync(file.fileno())
        ordinary.touch()
        shutil.copymode(path if path.exists() else ordinary, new)  # safetensors lets only the owner read
        new.replace(path)


def read(path: Path) -> tuple[Arrays, dict[str, str]]:
    """safetensors checks that the arrays fill the end of the file. It cannot give NumPy an FP8 one, so NumPy reads."""
    with path.open("rb") as file:
        try:
            with safe_open(path, "numpy") as header:
                slices = {name: header.get_slice(name) for name in header.offset_keys()}
                metadata = header.metadata() or {}
                places = {name: (each.get_dtype(), each.get_shape()) for name, each in slices.items()}
        except SafetensorError as error:
            raise ArgumentError(f"{path} is damaged, or is no safetensors file: {error}") from None
        for name, (code, _) in places.items():
            if code not in TYPES:
                raise DTypeError(f"{name} in {path} has type {code}, which Lanewise does not have")
        file.seek(-sum(TYPES[code].itemsize * prod(shape) for code, shape in places.values()), os.SEEK_END)
        arrays = {
            name: np.fromfile(file, TYPES[code], prod(shape)).reshape(shape) for name, (code, shape) in places.items()
        }
    return arrays, metadata
