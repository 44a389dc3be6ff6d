"""`lw.math.uniform`, stated in NumPy from the definition of Philox4x32-10."""

import numpy as np

LOW = np.uint64(0xFFFFFFFF)


def philox(counter, key):
    """Each word is an array of uint64 below 2^32."""
    (c0, c1, c2, c3), (k0, k1) = ([np.asarray(word, np.uint64) for word in words] for words in (counter, key))
    for _ in range(10):
        a, b = c0 * np.uint64(0xD2511F53), c2 * np.uint64(0xCD9E8D57)
        c0, c1, c2, c3 = b >> 32 ^ c1 ^ k0, b & LOW, a >> 32 ^ c3 ^ k1, a & LOW
        k0, k1 = k0 + np.uint64(0x9E3779B9) & LOW, k1 + np.uint64(0xBB67AE85) & LOW
    return c0, c1, c2, c3


def uniform(seed, position, stream=0):
    seed, position = (np.asarray(each).astype(np.uint64) for each in (seed, position))
    block = position // 4
    words = philox((block & LOW, block >> 32, stream, 0), (seed & LOW, seed >> 32))
    word = np.choose((position % 4).astype(np.intp), words)
    return (((word >> 9) + 0.5) / 2**23).astype(np.float32)


def positions(*shape):
    return np.arange(np.prod(shape, dtype=int)).reshape(shape)
