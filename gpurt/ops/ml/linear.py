"""Linear models."""

from gpurt.ops.ml.arguments import Floats, Ints, Strings, affine, as_matrix, as_rows, ml_operator, one_list
from gpurt.ops.ml.scores import apply_post_transform, best_labels, for_both_classes
from gpurt.prims import Tensor


@ml_operator("LinearRegressor")
def linear_regressor(
    x: Tensor,
    *,
    coefficients: Floats,
    intercepts: Floats = (),
    post_transform: str = "NONE",
    targets: int = 1,
) -> Tensor:
    weights = as_matrix("coefficients", coefficients, targets)
    return apply_post_transform(affine(as_rows(x), weights, intercepts), post_transform)


@ml_operator("LinearClassifier")
def linear_classifier(
    x: Tensor,
    *,
    classlabels_ints: Ints = (),
    classlabels_strings: Strings = (),
    coefficients: Floats,
    intercepts: Floats = (),
    multi_class: int = 0,  # how the model was trained, which post_transform already reflects
    post_transform: str = "NONE",
) -> tuple[Tensor, Tensor]:
    rows, labels = as_rows(x), one_list("the labels", classlabels_ints, classlabels_strings)
    has_one_score = len(labels) == 2 and len(coefficients) == rows.shape[1]
    weights = as_matrix("coefficients", coefficients, 1 if has_one_score else len(labels))
    scores = affine(rows, weights, intercepts)
    scores = for_both_classes(scores) if has_one_score else scores
    return best_labels(scores, labels), apply_post_transform(scores, post_transform)
