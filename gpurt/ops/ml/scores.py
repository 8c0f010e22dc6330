"""Turns a predictor's raw scores, float64 [rows, targets], into its output scores and labels."""

import math
from collections.abc import Callable
from statistics import NormalDist

import numpy as np

from gpurt import prims as p
from gpurt.dtypes import FLOAT32, FLOAT64, DType, NDArray
from gpurt.prims import Tensor
from gpurt.prims.numpy_only import map_python, numpy_step


def _softmax_of_nonzero(scores: Tensor) -> Tensor:
    is_zero = abs(scores) <= 1e-7  # onnxruntime's margin
    return p.where(is_zero, 0, p.softmax(p.where(is_zero, -math.inf, scores)))


def _probit(chance: float) -> float:
    if 0 < chance < 1:
        return NormalDist().inv_cdf(chance)
    return -math.inf if chance == 0 else math.inf if chance == 1 else math.nan


# In the order of TreeEnsemble's codes.
TRANSFORMS: dict[str, Callable[[Tensor], Tensor]] = {
    "NONE": lambda scores: scores,
    "SOFTMAX": p.softmax,
    "LOGISTIC": p.sigmoid,
    "SOFTMAX_ZERO": _softmax_of_nonzero,
    "PROBIT": lambda scores: map_python(_probit, FLOAT64, scores),
}


def apply_post_transform(scores: Tensor, post_transform: str, dtype: DType = FLOAT32) -> Tensor:
    p.expect(post_transform in TRANSFORMS, f"post_transform is not one of {', '.join(TRANSFORMS)}")
    return p.cast(TRANSFORMS[post_transform](scores), dtype)


def for_both_classes(score: Tensor, *, is_probability: bool = False) -> Tensor:
    """Expands a binary classifier's score for the second class into a column for each class."""
    return p.concat([1 - score if is_probability else -score, score], 1)


def best_labels(scores: Tensor, labels: NDArray) -> Tensor:
    """Returns the label of each row's highest score, or of the first if several tie."""
    p.expect(scores.shape[1] == len(labels), f"there are {len(labels)} labels for {scores.shape[1]} scores")

    def label(rows: NDArray) -> NDArray:
        return np.asarray(labels[rows.argmax(1)])

    return numpy_step(label, [scores], (labels.dtype, scores.shape[:1]))
