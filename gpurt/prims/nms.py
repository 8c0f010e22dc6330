"""Greedy non-max suppression (NMS)."""

from typing import Any

import numpy as np

from gpurt.dims import Dim
from gpurt.dtypes import INT64, NDArray
from gpurt.prims.tape import apply
from gpurt.prims.tensor import Primitive, Tensor

_ROUND = 128  # candidates


def _iou(a: NDArray, b: NDArray) -> Any:
    """Returns the intersection over union of each box in `a` with each in `b`. Both are [4, boxes]."""
    a, b = a[:, :, None], b[:, None]
    shared = np.prod(np.maximum(np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]), 0), 0)
    return shared / (np.prod(a[2:] - a[:2], 0) + np.prod(b[2:] - b[:2], 0) - shared)


def _select_boxes(sides: NDArray, candidates: NDArray, threshold: NDArray, most: int) -> list[int]:
    """Runs NMS on one list of candidates, a batch at a time, and returns the indices of the boxes kept."""
    chosen: list[int] = []
    for first in range(0, len(candidates), _ROUND):
        if len(chosen) >= most:
            break
        some = candidates[first : first + _ROUND]
        some = some[~(_iou(sides.take(chosen, 1), sides.take(some, 1)) > threshold).any(0)]
        clashes = _iou(sides.take(some, 1), sides.take(some, 1)) > threshold
        suppressed = np.zeros(len(some), bool)
        for position, index in enumerate(some.tolist()):
            if not suppressed[position]:
                chosen.append(index)
                suppressed |= clashes[position]
    return chosen[:most]


def _nms_reference(boxes: NDArray, candidates: NDArray, threshold: NDArray, *, most: int) -> NDArray:
    result = np.full((*candidates.shape[:2], most), -1, INT64)
    sides = np.ascontiguousarray(boxes.swapaxes(1, 2))
    for batch, label in np.ndindex(candidates.shape[:2]):
        listed = candidates[batch, label]
        chosen = _select_boxes(sides[batch], listed[listed >= 0], threshold, most)
        result[batch, label, : len(chosen)] = chosen
    return result


NON_MAX_SUPPRESSION = Primitive("non_max_suppression", _nms_reference)


def greedy_nms(boxes: Tensor, candidates: Tensor, threshold: Tensor, most: Dim) -> Tensor:
    """Keeps the first `most` candidates of each list that overlap no kept box by more than `threshold`.

    `boxes` is float32 [batch, count, 4]: two low coordinates and then two high ones. `candidates` is int64
    [batch, lists, count], and the result is [batch, lists, most]. Both hold indices of boxes, followed by -1.
    Overlap is intersection over union.
    """
    return apply(
        NON_MAX_SUPPRESSION, [boxes, candidates, threshold], (INT64, (*candidates.shape[:2], most)), most=most
    )
