"""DynamicTimeWarping and BifurcationDetector. They are serial, so they run as host tasks."""

import numpy as np

from gpurt import dims
from gpurt import prims as p
from gpurt.dtypes import FLOAT32, INT32, INT64, NDArray
from gpurt.ops.registry import MICROSOFT, operator
from gpurt.prims import Tensor
from gpurt.prims.host_tasks import TaskArray, TaskRuntime, read_scalar, run_on_host


@operator("DynamicTimeWarping", domain=MICROSOFT)
def dynamic_time_warping(costs: Tensor) -> tuple[Tensor, ...]:
    p.expect_type("the input", costs, FLOAT32)
    fits = costs.rank >= 2 and costs.shape[:-2] in ((), (1,)) and costs.size > 0
    p.expect(fits, f"the input is {dims.show(costs.shape)}, not [M, N] or [1, M, N] with M and N above 0")
    return run_on_host(lambda host, x: [_cheapest_path(host.read(x))], [p.reshape(costs, costs.shape[-2:])])


def _cheapest_path(costs: NDArray) -> NDArray:
    """Returns the rows and columns [2, length] of the cheapest monotonic path between opposite corners."""
    rows, columns = costs.shape
    totals = np.pad(np.ascontiguousarray(costs), [(1, 0), (1, 0)], constant_values=np.inf)
    totals[0, 0], flat = 0, totals.reshape(-1)
    for diagonal in range(rows + columns - 1):  # the cells of an anti-diagonal are independent
        first, end = (
            diagonal + i * columns for i in (max(0, diagonal - columns + 1), min(rows, diagonal + 1))
        )
        corner, above, left, cell = (
            flat[first + offset : end + offset : columns] for offset in (0, 1, columns + 1, columns + 2)
        )
        # As in Whisper, any tie moves right, even one between the other two moves.
        nearest = np.minimum(corner, above)
        cell += np.where((nearest < left) & (corner != above), nearest, left)
    row, column, path = rows - 1, columns - 1, []
    while row >= 0 and column >= 0:
        path.append((row, column))
        (corner, above), (left, _) = totals[row : row + 2, column : column + 2].tolist()
        is_diagonal, is_down = corner < above and corner < left, above < corner and above < left
        row, column = row - (is_diagonal or is_down), column - (not is_down)
    return np.ascontiguousarray(np.array(path[::-1], INT32).T)


@operator("BifurcationDetector", domain=MICROSOFT)
def bifurcation_detector(
    src_tokens: Tensor,
    cur_tokens: Tensor,
    prev_suffix_match_idx: Tensor,
    pred_tokens: Tensor | None = None,
    *,
    min_ngram_size: int = 1,
    max_ngram_size: int = 3,
) -> tuple[Tensor, ...]:
    p.expect(0 < min_ngram_size <= max_ngram_size, "min_ngram_size must be from 1 to max_ngram_size")
    lists = [src_tokens, cur_tokens, *([] if pred_tokens is None else [pred_tokens])]
    for each in (*lists, prev_suffix_match_idx):
        p.expect_type("each input", each, INT64)
    for each in lists:
        p.expect_rank("a list of tokens", each, 1)

    def detect(host: TaskRuntime, previous: TaskArray, *arrays: TaskArray) -> list[TaskArray]:
        source, tokens, *predictions = map(host.read, arrays)
        for predicted in predictions:
            start = read_scalar(host, previous, "prev_suffix_match_idx")
            tokens = np.concatenate([tokens, _accepted_tokens(source, start, predicted)])
        match = _suffix_match(source, tokens, range(min_ngram_size, max_ngram_size + 1))
        return [tokens, np.full(previous.shape, match, INT64)]

    return run_on_host(detect, [prev_suffix_match_idx, *lists])


def _accepted_tokens(source: NDArray, start: int, predicted: NDArray) -> NDArray:
    """Returns the predicted tokens up to and including the first that departs from `source[start:]`."""
    p.expect(0 <= start <= len(source), f"prev_suffix_match_idx is {start}, but src_tokens has {len(source)}")
    count = len(source) - start + 1
    p.expect(len(predicted) == count, f"pred_tokens has {len(predicted)} tokens, not {count}")
    differs = np.append(predicted[:-1] != source[start:], True)
    return predicted[: differs.argmax() + 1]


def _suffix_match(source: NDArray, tokens: NDArray, sizes: range) -> int:
    """Returns where the longest matching suffix of `tokens` ends in `source`, or -1 unless it is unique."""
    match = -1
    for size in sizes:
        if size > min(len(tokens), len(source)):
            break
        windows = np.lib.stride_tricks.sliding_window_view(source, size)
        starts = np.flatnonzero((windows == tokens[-size:]).all(1))
        if len(starts) == 0:
            break
        match = int(starts[0]) + size if len(starts) == 1 else -1
        if match == len(source):
            break
    return match
