"""Prepares a batch of real photographs for a network, and sorts their pixels. `make quickstart` runs this.

Each result is checked against NumPy, and timed beside NumPy and beside a plain copy of as many bytes.
"""

from importlib.util import find_spec
from statistics import median
from time import perf_counter
from timeit import repeat

import numpy as np
from rich.console import Console
from rich.table import Column, Table
from skimage import data

import lanewise as lw

SIDE = 224
MEAN = np.array([0.485, 0.456, 0.406], np.float32).reshape(1, 3, 1, 1)  # ImageNet's
DEVIATION = np.array([0.229, 0.224, 0.225], np.float32).reshape(1, 3, 1, 1)

ON_GPU = find_spec("cupy") is not None and "cuda:0" in lw.devices()
if ON_GPU:
    import cupy as xp
else:
    xp = np


def crops(count):
    """Random crops of the photographs that ship in scikit-image, as u8 NHWC."""
    photographs, random = [data.astronaut(), data.chelsea(), data.coffee(), data.rocket()], np.random.default_rng(0)
    batch = np.empty((count, SIDE, SIDE, 3), np.uint8)
    for index in range(count):
        photograph = photographs[index % len(photographs)]
        top, left = (random.integers(extent - SIDE) for extent in photograph.shape[:2])
        batch[index] = photograph[top : top + SIDE, left : left + SIDE]
    return batch


def milliseconds(call):
    """The median of five batches, after a warm-up."""
    calls, times = 20 if ON_GPU else 3, []
    for _ in range(6):
        start = perf_counter()
        for _ in range(calls):
            call()
        if ON_GPU:
            xp.cuda.get_current_stream().synchronize()
        times.append((perf_counter() - start) / calls * 1e3)
    return median(times[1:])


def arrays_of(result):
    return [result.data] if isinstance(result, lw.Tensor) else list(result) if isinstance(result, tuple) else [result]


def compare(title, with_numpy, function, x, *arguments, **keywords):
    """One row of the table."""
    expected = arrays_of(with_numpy())
    result = function(x, *arguments, **keywords)
    for ours, theirs in zip(arrays_of(result), expected, strict=True):
        ours = ours.get() if ON_GPU else ours
        assert np.array_equal(ours.view(theirs.dtype).reshape(theirs.shape), theirs), f"{title} differs from NumPy"

    plan = lw.plan(function, x, *arguments, **keywords, out=result)
    time = milliseconds(plan)
    half = (x.nbytes + sum(array.nbytes for array in expected)) // 2
    source, target = xp.asarray(np.ones(half, np.uint8)), xp.empty(half, np.uint8)
    copy_time = milliseconds(lambda: xp.copyto(target, source))
    numpy_time = min(repeat(with_numpy, number=1, repeat=2)) * 1e3
    return title, f"{time:.2f}", f"{copy_time:.2f}", f"{numpy_time:.0f}", f"{numpy_time / time:.1f} x"


def rows(batch):
    # The mean and the deviation are applied in the same pass as the change of layout and type.
    zero_point, scale = 255 * MEAN, 1 / (255 * DEVIATION)
    normalise = {"dtype": "float16", "src_zero_point": xp.asarray(zero_point), "src_scale": xp.asarray(scale)}

    def nchw(images):
        return ((np.ascontiguousarray(images.transpose(0, 3, 1, 2)) - zero_point) * scale).astype(np.float16)

    def blocked(images):
        padded = np.zeros((len(images), SIDE, SIDE, 16), np.float16)
        padded[..., :3] = nchw(images).transpose(0, 2, 3, 1)
        return padded

    yield compare(
        "u8 NHWC to normalised f16 NCHW", lambda: nchw(batch), lw.permute, xp.asarray(batch), (0, 3, 1, 2), **normalise
    )
    channels_first = xp.asarray(batch).transpose(0, 3, 1, 2)
    yield compare("the same to nChw16c", lambda: blocked(batch), lw.reorder, channels_first, "nChw16c", **normalise)

    grey = batch.astype(np.float32) @ np.array([0.299, 0.587, 0.114], np.float32)
    yield compare("sort each line by brightness", lambda: np.sort(grey), lw.sort, xp.asarray(grey))

    pixels = grey.reshape(len(grey), -1)

    def brightest():
        # Photographs are full of ties, which go to the lower index, so each key carries its index.
        keys = -pixels.view(np.int32).astype(np.int64) << 32 | np.arange(pixels.shape[1])
        indices = np.sort(np.partition(keys, 50)[:, :50]) & 0xFFFFFFFF
        return np.take_along_axis(pixels, indices, 1), indices

    yield compare("the 50 brightest pixels of each", brightest, lw.topk, xp.asarray(pixels), 50)


def main():
    batch = crops(256 if ON_GPU else 64)
    times = [Column(name, justify="right") for name in ("Lanewise", "a copy", "NumPy", "gain")]
    table = Table(
        "", *times, title=f"{len(batch)} photographs of {SIDE} x {SIDE} on the {'GPU' if ON_GPU else 'CPU'}, ms"
    )
    for row in rows(batch):
        table.add_row(*row)
    Console().print(table)
    print("Every result equals NumPy's. NumPy works on one CPU core" + ("." if ON_GPU else ", and made the copy."))


if __name__ == "__main__":
    main()
