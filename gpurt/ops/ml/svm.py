"""Support vector machines, in libsvm's layout."""

import itertools

import numpy as np

from gpurt import prims as p
from gpurt.dtypes import FLOAT64, INT64, NDArray
from gpurt.ops.ml.arguments import Floats, Ints, Strings, affine, as_matrix, as_rows, ml_operator, one_list
from gpurt.ops.ml.scores import apply_post_transform, best_labels, for_both_classes
from gpurt.prims import Tensor
from gpurt.prims.numpy_only import numpy_step

_KERNELS = ("LINEAR", "POLY", "RBF", "SIGMOID")
# libsvm's settings for probabilities. Its iteration stops early, so only the same ones give its results.
_LEAST_CHANCE, _TOLERANCE, _MAX_SWEEPS = 1e-7, 0.005, 100


def _kernel_values(rows: Tensor, vectors: NDArray, kernel_type: str, kernel_params: Floats) -> Tensor:
    """Evaluates the SVM's kernel function between each row and each support vector."""
    p.expect(kernel_type in _KERNELS, f"kernel_type is not one of {', '.join(_KERNELS)}")
    p.expect(len(kernel_params) in (0, 3), "kernel_params must be gamma, coef0 and degree")
    gamma, offset, degree = kernel_params or (0, 0, 0)
    products = affine(rows, vectors)
    if kernel_type == "RBF":
        lengths = p.reduce("sum", rows * rows, [1]) + p.literal(np.vecdot(vectors, vectors))
        return p.exp(-gamma * p.maximum(lengths - 2 * products, 0))
    if kernel_type == "POLY":
        return p.elementwise("power", gamma * products + offset, degree)
    return p.tanh(gamma * products + offset) if kernel_type == "SIGMOID" else products


@ml_operator("SVMRegressor")
def svm_regressor(
    x: Tensor,
    *,
    coefficients: Floats,
    kernel_params: Floats = (),
    kernel_type: str = "LINEAR",
    n_supports: int = 0,
    one_class: int = 0,
    post_transform: str = "NONE",
    rho: Floats,
    support_vectors: Floats = (),
) -> Tensor:
    rows = as_rows(x)
    if n_supports:
        vectors = as_matrix("support_vectors", support_vectors, n_supports)
        rows = _kernel_values(rows, vectors, kernel_type, kernel_params)
    scores = affine(rows, as_matrix("coefficients", coefficients, 1), rho)
    if one_class:
        scores = p.where(scores > 0, p.scalar(1, FLOAT64), -1)
    return apply_post_transform(scores, post_transform)


@ml_operator("SVMClassifier")
def svm_classifier(
    x: Tensor,
    *,
    classlabels_ints: Ints = (),
    classlabels_strings: Strings = (),
    coefficients: Floats,
    kernel_params: Floats = (),
    kernel_type: str = "LINEAR",
    post_transform: str = "NONE",
    prob_a: Floats = (),
    prob_b: Floats = (),
    rho: Floats,
    support_vectors: Floats = (),
    vectors_per_class: Ints = (),
) -> tuple[Tensor, Tensor]:
    rows, labels = as_rows(x), one_list("the labels", classlabels_ints, classlabels_strings)
    classes = len(labels)
    if not any(vectors_per_class):
        scores = affine(rows, as_matrix("coefficients", coefficients, classes), rho)
        return best_labels(scores, labels), apply_post_transform(scores, post_transform)

    pairs = classes * (classes - 1) // 2
    p.expect(
        len(vectors_per_class) == classes > 1 and min(vectors_per_class) >= 0,
        f"vectors_per_class must have a count for each of {classes} classes, and two at least",
    )
    p.expect(
        len(rho) == pairs and len(prob_a) == len(prob_b) and len(prob_a) in (0, pairs),
        f"rho, prob_a and prob_b must have a value for each of {pairs} pairs of classes",
    )
    vectors = as_matrix("support_vectors", support_vectors, sum(vectors_per_class))
    similarities = _kernel_values(rows, vectors, kernel_type, kernel_params)
    weights = as_matrix("coefficients", coefficients, classes - 1)
    margins = _one_vs_one_margins(similarities, weights, vectors_per_class) + p.literal(rho, FLOAT64)

    by_class = (FLOAT64, (rows.shape[0], classes))
    if prob_a:
        chances = p.sigmoid(-(margins * p.literal(prob_a, FLOAT64) + p.literal(prob_b, FLOAT64)))
        chances = p.clip(chances, _LEAST_CHANCE, 1 - _LEAST_CHANCE)
        scores = numpy_step(_couple_probabilities, [chances], by_class, classes=classes)
    else:
        scores = for_both_classes(margins) if classes == 2 else margins
    votes = numpy_step(_count_pairwise_wins, [margins], by_class, classes=classes)
    return best_labels(votes, labels), apply_post_transform(scores, post_transform)


def _one_vs_one_margins(similarities: Tensor, weights: NDArray, counts: Ints) -> Tensor:
    """Returns the decision value for each pair of classes, from the support vectors of both.

    A column of `weights` belongs to one vector, and has a row for each class other than that vector's.
    """
    p.expect(weights.shape[1] == sum(counts), "coefficients must have a column for each support vector")
    spans = itertools.pairwise([0, *itertools.accumulate(counts)])
    by_class = [
        affine(p.narrow(similarities, 1, start, end - start), weights[:, start:end]) for start, end in spans
    ]
    shares = p.concat(by_class, 1)
    first, second = np.triu_indices(len(counts), 1)
    of_first, of_second = first * len(weights) + second - 1, second * len(weights) + first
    return p.gather(shares, p.literal(of_first, INT64), 1) + p.gather(shares, p.literal(of_second, INT64), 1)


def _pairwise_matrix(wins: NDArray, classes: int) -> NDArray:
    """Expands one result for each pair of classes into [row, i, j]: how much class i beats class j."""
    table = np.zeros((len(wins), classes, classes))
    first, second = np.triu_indices(classes, 1)
    table[:, first, second], table[:, second, first] = wins, 1 - wins
    return table


def _count_pairwise_wins(margins: NDArray, *, classes: int) -> NDArray:
    return np.asarray(_pairwise_matrix((margins > 0).astype(FLOAT64), classes).sum(2))


def _couple_probabilities(chances: NDArray, *, classes: int) -> NDArray:
    """Turns pairwise probabilities into class probabilities, by Wu, Lin and Weng's second method."""
    wins = _pairwise_matrix(chances, classes)
    form = np.eye(classes) * (wins**2).sum(1, keepdims=True) - wins * wins.mT
    estimate = np.full((len(wins), classes), 1 / classes)

    def residual() -> NDArray:
        gradient = np.vecdot(form, estimate[:, None])
        return np.asarray(gradient - np.vecdot(gradient, estimate)[:, None])

    for _ in range(_MAX_SWEEPS):
        is_moving = abs(residual()).max(1) >= _TOLERANCE / classes
        if not is_moving.any():
            break
        for each in range(classes):
            estimate[:, each] -= is_moving * residual()[:, each] / form[:, each, each]
            estimate /= estimate.sum(1, keepdims=True)
    return estimate
