"""Tree ensembles, in ONNX's present encoding and in the older one that converters write."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from gpurt import dtypes, errors
from gpurt import prims as p
from gpurt.dtypes import FLOAT64, INT64, NDArray
from gpurt.ops.ml.arguments import Floats, Ints, Strings, as_rows, ml_operator, one_list
from gpurt.ops.ml.forest import AGGREGATES, TESTS, Forest, LeafVotes, TreeBranches, expect_indices
from gpurt.ops.ml.scores import TRANSFORMS, apply_post_transform, best_labels, for_both_classes
from gpurt.prims import Tensor

Array: TypeAlias = np.ndarray[Any, Any]


def _expect_same_lengths(name: str, *lists: Sequence[Any] | NDArray) -> None:
    p.expect(len(set(map(len, lists))) == 1, f"the lists that describe the {name} differ in length")


def _list_or_tensor(values: Floats, tensor: Array | None) -> NDArray:
    """Returns, as float64, whichever is given of a float32 list attribute and its tensor form."""
    p.expect(not values or tensor is None or not tensor.size, "values are given as a list and as a tensor")
    return np.array(values if values or tensor is None else tensor, FLOAT64).ravel()


def _enum_name(name: str, code: int, choices: Sequence[str]) -> str:
    """Returns the name in `choices` that an integer attribute stands for."""
    p.expect(0 <= code < len(choices), f"{name} must be from 0 to {len(choices) - 1}, not {code}")
    return choices[code]


@ml_operator("TreeEnsemble", since=5)
def tree_ensemble(
    x: Tensor,
    *,
    aggregate_function: int = 1,
    leaf_targetids: Ints,
    leaf_weights: Array,
    membership_values: Array | None = None,
    n_targets: int,
    nodes_falseleafs: Ints,
    nodes_falsenodeids: Ints,
    nodes_featureids: Ints,
    nodes_hitrates: Array | None = None,  # a hint
    nodes_missing_value_tracks_true: Ints = (),
    nodes_modes: Array,
    nodes_splits: Array,
    nodes_trueleafs: Ints,
    nodes_truenodeids: Ints,
    post_transform: int = 0,
    tree_roots: Ints,
) -> Tensor:
    p.expect_type("the input", x, dtypes.FLOATS)
    count, leaves = len(nodes_featureids), len(leaf_targetids)

    def links(indices: Ints, are_leaves: Ints) -> NDArray:
        """Encodes child ids as `TreeBranches` links, after checking their range."""
        _expect_same_lengths("nodes", nodes_featureids, indices, are_leaves)
        index, is_leaf = np.array(indices, INT64), np.array(are_leaves, bool)
        expect_indices("links to nodes", index[~is_leaf], count)
        expect_indices("links to leaves", index[is_leaf], leaves)
        return np.where(is_leaf, ~index, index)

    branches = TreeBranches(
        np.array(nodes_featureids, INT64),
        nodes_modes.astype(INT64).ravel(),
        nodes_splits.ravel(),
        np.array(nodes_missing_value_tracks_true or [0] * count),
        links(nodes_truenodeids, nodes_trueleafs),
        links(nodes_falsenodeids, nodes_falseleafs),
    )
    votes = LeafVotes(np.arange(leaves), np.array(leaf_targetids, INT64), leaf_weights.ravel())
    roots = np.array(tree_roots, INT64)
    _expect_same_lengths("nodes", *vars(branches).values())
    _expect_same_lengths("leaves", *vars(votes).values())
    expect_indices("tree_roots", roots, count)

    forest = Forest(roots, branches, votes, leaves, _list_or_tensor((), membership_values))
    aggregate = _enum_name("aggregate_function", aggregate_function, list(AGGREGATES))
    transform = _enum_name("post_transform", post_transform, list(TRANSFORMS))
    return apply_post_transform(forest.scores(as_rows(x), n_targets, aggregate), transform, x.dtype)


def _forest_by_ids(
    trees: Ints,
    ids: Ints,
    modes: Strings,
    features: Ints,
    splits: NDArray,
    missing_is_true: Ints,
    if_true: Ints,
    if_false: Ints,
    votes: tuple[Ints, Ints, Ints, NDArray],
) -> Forest:
    """Builds a `Forest` from the older encoding, which names branches and leaves alike by tree and node id.

    A tree's first node is its root. `votes` are trees, nodes, targets and weights.
    """
    missing_is_true = missing_is_true or [0] * len(ids)
    _expect_same_lengths("nodes", trees, ids, modes, features, splits, missing_is_true, if_true, if_false)
    _expect_same_lengths("leaves", *votes)
    codes = {"LEAF": -1} | {name: code for code, name in enumerate(TESTS)}
    p.expect(set(modes) <= codes.keys(), f"nodes_modes has others than {', '.join(codes)}")
    tests = np.array([codes[mode] for mode in modes], INT64)
    is_branch = tests >= 0
    links = np.where(is_branch, np.cumsum(is_branch, dtype=INT64) - 1, -np.cumsum(~is_branch, dtype=INT64))
    link_of = dict(zip(zip(trees, ids, strict=True), links.tolist(), strict=True))
    p.expect(len(link_of) == len(ids), "two nodes of a tree have one id")

    def links_to(of_trees: Ints, nodes: Ints) -> NDArray:
        try:
            return np.array([link_of[key] for key in zip(of_trees, nodes, strict=True)], INT64)
        except KeyError as error:
            raise errors.InvalidArgument("tree {} has no node {}".format(*error.args[0])) from None

    def of_branches(values: Ints | NDArray) -> Any:
        return np.asarray(values)[is_branch]

    children = [
        links_to(of_branches(trees).tolist(), of_branches(each).tolist()) for each in (if_true, if_false)
    ]
    branches = TreeBranches(
        of_branches(features), tests[is_branch], of_branches(splits), of_branches(missing_is_true), *children
    )
    voters = links_to(*votes[:2])
    counts = voters < 0  # some converters give weights to branches too, where no walk ends
    leaf_votes = LeafVotes(~voters[counts], np.array(votes[2], INT64)[counts], votes[3][counts])
    roots = links[np.unique(trees, return_index=True)[1]]
    return Forest(roots, branches, leaf_votes, modes.count("LEAF"))


def _add_base(scores: Tensor, base: NDArray) -> Tensor:
    """Adds each target's base value to its scores, if there are any."""
    p.expect(
        len(base) in (0, scores.shape[1]), f"{len(base)} base values do not fit {scores.shape[1]} scores"
    )
    return scores + p.literal(base) if len(base) else scores


@ml_operator("TreeEnsembleRegressor")
def tree_ensemble_regressor(
    x: Tensor,
    *,
    aggregate_function: str = "SUM",
    base_values: Floats = (),
    base_values_as_tensor: Array | None = None,
    n_targets: int,
    nodes_falsenodeids: Ints,
    nodes_featureids: Ints,
    nodes_hitrates: Floats = (),
    nodes_hitrates_as_tensor: Array | None = None,
    nodes_missing_value_tracks_true: Ints = (),
    nodes_modes: Strings,
    nodes_nodeids: Ints,
    nodes_treeids: Ints,
    nodes_truenodeids: Ints,
    nodes_values: Floats = (),
    nodes_values_as_tensor: Array | None = None,
    post_transform: str = "NONE",
    target_ids: Ints,
    target_nodeids: Ints,
    target_treeids: Ints,
    target_weights: Floats = (),
    target_weights_as_tensor: Array | None = None,
) -> Tensor:
    weights = _list_or_tensor(target_weights, target_weights_as_tensor)
    base = _list_or_tensor(base_values, base_values_as_tensor)
    forest = _forest_by_ids(
        nodes_treeids,
        nodes_nodeids,
        nodes_modes,
        nodes_featureids,
        _list_or_tensor(nodes_values, nodes_values_as_tensor),
        nodes_missing_value_tracks_true,
        nodes_truenodeids,
        nodes_falsenodeids,
        (target_treeids, target_nodeids, target_ids, weights),
    )
    scores = forest.scores(as_rows(x), n_targets, aggregate_function)
    return apply_post_transform(_add_base(scores, base), post_transform)


@ml_operator("TreeEnsembleClassifier")
def tree_ensemble_classifier(
    x: Tensor,
    *,
    base_values: Floats = (),
    base_values_as_tensor: Array | None = None,
    class_ids: Ints,
    class_nodeids: Ints,
    class_treeids: Ints,
    class_weights: Floats = (),
    class_weights_as_tensor: Array | None = None,
    classlabels_int64s: Ints = (),
    classlabels_strings: Strings = (),
    nodes_falsenodeids: Ints,
    nodes_featureids: Ints,
    nodes_hitrates: Floats = (),
    nodes_hitrates_as_tensor: Array | None = None,
    nodes_missing_value_tracks_true: Ints = (),
    nodes_modes: Strings,
    nodes_nodeids: Ints,
    nodes_treeids: Ints,
    nodes_truenodeids: Ints,
    nodes_values: Floats = (),
    nodes_values_as_tensor: Array | None = None,
    post_transform: str = "NONE",
) -> tuple[Tensor, Tensor]:
    labels = one_list("the labels", classlabels_int64s, classlabels_strings)
    weights = _list_or_tensor(class_weights, class_weights_as_tensor)
    base = _list_or_tensor(base_values, base_values_as_tensor)
    forest = _forest_by_ids(
        nodes_treeids,
        nodes_nodeids,
        nodes_modes,
        nodes_featureids,
        _list_or_tensor(nodes_values, nodes_values_as_tensor),
        nodes_missing_value_tracks_true,
        nodes_truenodeids,
        nodes_falsenodeids,
        (class_treeids, class_nodeids, class_ids, weights),
    )
    scores = forest.scores(as_rows(x), len(labels), "SUM")
    if len(labels) == 2 and len(set(class_ids)) == 1:
        # Converters store only the second class's score, though under the id 0. Nothing says whether it is a
        # probability or a margin, so the weights' signs decide, as in onnxruntime.
        column = class_ids[0]
        score = _add_base(p.narrow(scores, 1, column, 1), base[column:][:1] if len(base) == 2 else base)
        scores = for_both_classes(score, is_probability=post_transform != "LOGISTIC" and weights.min() >= 0)
    else:
        scores = _add_base(scores, base)
    return best_labels(scores, labels), apply_post_transform(scores, post_transform)
