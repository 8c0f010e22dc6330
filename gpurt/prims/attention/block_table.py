"""Checks a step's sequence lengths and block table once, for all the layers of paged attention.

    cumulative_lengths  int32 [B + 1]  where each sequence starts among the packed tokens, then their count
    past_lengths        int32 [B]      the tokens that each sequence has in the cache already
    block_table         int32 [B, W]   position p of sequence b is in block `block_table[b, p // block size]`

Every sequence has at least one new token, and ends within its row of the table and within `longest`. An
entry that names no block is unmapped. Whether that is an error depends on a layer's window, so the scan gives

    blocks_before       int32 [B + 1]  the running sum of the sequences' blocks, for load balancing
    mapped_from         int32 [B]      the position from which every block is mapped, up to the sequence's end

A GPU reports bad lengths only when the run ends. Until then, such a sequence is mapped from NOWHERE.
"""

import numpy as np

from gpurt import dims
from gpurt.dims import Dim
from gpurt.dtypes import INT32, INT64, NDArray
from gpurt.errors import InvalidArgument
from gpurt.prims.generic import gather, iota, reduce
from gpurt.prims.pointwise import cast
from gpurt.prims.tape import current_tape, record
from gpurt.prims.tensor import Primitive, Tensor
from gpurt.prims.views import narrow, reshape, unsqueeze

BAD_STARTS = "the cumulative sequence lengths must rise from 0 to the number of tokens, by at least 1 each"
BAD_PAST = "a past sequence length is negative, or its sequence outgrows block_table or the rotary tables"
BAD_BLOCK = "block_table names no block of the cache for tokens that a sequence reads or writes"
NOWHERE = 2**31 - 1


def _scan_reference(
    cumulative_lengths: NDArray,
    past_lengths: NDArray,
    block_table: NDArray,
    *,
    tokens: int,
    blocks: int,
    block_size: int,
    longest: int,
) -> tuple[NDArray, NDArray]:
    starts, longest = cumulative_lengths.tolist(), min(longest, block_table.shape[1] * block_size)
    if starts[0] != 0 or starts[-1] != tokens:
        raise InvalidArgument(f"{BAD_STARTS} (found {starts[0] or starts[-1]})")
    blocks_before, mapped_from = [0], []
    for sequence, past in enumerate(past_lengths.tolist()):
        count = starts[sequence + 1] - starts[sequence]
        if count < 1:
            raise InvalidArgument(f"{BAD_STARTS} (found {starts[sequence + 1]})")
        if not 0 <= past <= longest - count:
            raise InvalidArgument(f"{BAD_PAST} (found {past})")
        used = block_table[sequence, : dims.ceil_div(past + count, block_size)]
        (unmapped,) = (used.view(np.uint32) >= blocks).nonzero()
        blocks_before.append(blocks_before[-1] + len(used))
        mapped_from.append((int(unmapped[-1]) + 1) * block_size if len(unmapped) else 0)
    return np.array(blocks_before, INT32), np.array(mapped_from, INT32)


SCAN_BLOCK_TABLE = Primitive("scan_block_table", _scan_reference)


def scan_block_table(
    cumulative_lengths: Tensor, past_lengths: Tensor, block_table: Tensor, **sizes: Dim
) -> tuple[Tensor, ...]:
    """Returns `blocks_before` and `mapped_from`. A layer reuses the scan of an earlier one like it."""
    inputs = cumulative_lengths, past_lengths, block_table
    for node in current_tape().nodes:
        is_alike = node.primitive is SCAN_BLOCK_TABLE and node.inputs == inputs
        if is_alike and all(dims.same(size, node.attributes[name]) for name, size in sizes.items()):
            return node.outputs
    results = [(INT32, cumulative_lengths.shape), (INT32, past_lengths.shape)]
    return record(SCAN_BLOCK_TABLE, inputs, results, **sizes)


def locate_tokens(cumulative_lengths: Tensor, past_lengths: Tensor, tokens: Dim) -> tuple[Tensor, Tensor]:
    """Returns each packed token's sequence and its position in that sequence, both int64 [tokens]."""
    (batch,), past = past_lengths.shape, cast(past_lengths, INT64)
    if tokens == batch:
        return iota(batch), past
    starts = cast(narrow(cumulative_lengths, 0, 0, batch), INT64)
    has_started = unsqueeze(iota(tokens), 1) >= narrow(starts, 0, 1, batch - 1)
    sequences = reshape(reduce("sum", cast(has_started, INT64), [1]), (tokens,))
    return sequences, iota(tokens) + gather(past - starts, sequences)
