"""Random numbers that never change.

The golden logits hold only while the weights stay the same, and numpy does not promise to keep the
streams of its generators. These use integer arithmetic and correctly rounded operations alone.
"""

import hashlib
import math

import numpy as np


def bits(key, shape):
    """SplitMix64, started from a hash of `key`."""
    start = np.uint64(int.from_bytes(hashlib.sha256(key.encode()).digest()[:8], "little"))
    z = start + np.arange(1, math.prod(shape) + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return (z ^ (z >> np.uint64(31))).reshape(shape)


def integers(key, shape, end):
    return (bits(key, shape) % np.uint64(end)).astype(np.int64)


def uniform(key, shape, low, high):
    return low + (high - low) * (integers(key, shape, 2**24) / 2**24)


def normal(key, shape):
    """Mean 0 and variance 1, from the sum of four uniform numbers."""
    total = bits(key, shape).view(np.uint16).reshape(*shape, 4).sum(axis=-1, dtype=np.int64)
    return (total - 2 * 65535) * (math.sqrt(3) / 65536)
