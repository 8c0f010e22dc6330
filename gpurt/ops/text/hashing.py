"""MurmurHash3, which scikit-learn's feature hashers export beside their string operators."""

import numpy as np

from gpurt import dtypes
from gpurt import prims as p
from gpurt.dtypes import INT32, STRING, UINT32, NDArray
from gpurt.ops.registry import MICROSOFT, operator
from gpurt.prims import Tensor
from gpurt.prims.numpy_only import numpy_step

_KEYS = frozenset({INT32, UINT32, dtypes.INT64, dtypes.UINT64, dtypes.FLOAT32, dtypes.FLOAT64, STRING})


def _rotate_left(words: NDArray, bits: int) -> NDArray:
    return words << bits | words >> (32 - bits)


def _hash_rows(keys: NDArray, seed: int) -> NDArray:
    """Returns the 32-bit MurmurHash3 of each row of bytes."""
    count, length = keys.shape
    words = np.pad(keys, [(0, 0), (0, -length % 4)]).view("<u4")
    hashes = np.full(count, seed % 2**32, UINT32)
    for index, column in enumerate((_rotate_left(words * 0xCC9E2D51, 15) * 0x1B873593).T):
        hashes ^= column
        if index < length // 4:  # a last, partial word is not stirred in
            hashes = _rotate_left(hashes, 13) * 5 + 0xE6546B64
    hashes ^= length
    hashes = (hashes ^ hashes >> 16) * 0x85EBCA6B
    hashes = (hashes ^ hashes >> 13) * 0xC2B2AE35
    return np.asarray(hashes ^ hashes >> 16)


def _hash_texts(texts: NDArray, seed: int) -> NDArray:
    encoded = np.array([text.encode() for text in texts], object)
    lengths, hashes = np.array(list(map(len, encoded))), np.empty(texts.size, UINT32)
    for length in np.unique(lengths):
        chosen = lengths == length
        rows = np.frombuffer(b"".join(encoded[chosen]), np.uint8).reshape(chosen.sum(), length)
        hashes[chosen] = _hash_rows(rows, seed)
    return hashes


@operator("MurmurHash3", domain=MICROSOFT, host_only=True)
def murmur_hash(x: Tensor, *, positive: int = 1, seed: int = 0) -> Tensor:
    p.expect_type("the input", x, _KEYS)
    dtype = UINT32 if positive == 1 else INT32

    def murmur(keys: NDArray) -> NDArray:
        flat = keys.flatten()
        if keys.dtype == STRING:
            hashes = _hash_texts(flat, seed)
        else:
            hashes = _hash_rows(flat.view(np.uint8).reshape(flat.size, flat.itemsize), seed)
        return hashes.view(dtype).reshape(keys.shape)

    return numpy_step(murmur, [x], (dtype, x.shape))
