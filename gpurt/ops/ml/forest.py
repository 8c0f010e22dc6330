"""Evaluates decision trees, stored as flat arrays, for all rows and all trees at once."""

from dataclasses import dataclass

import numpy as np

from gpurt import prims as p
from gpurt.dtypes import FLOAT64, INT64, NDArray
from gpurt.prims import Tensor
from gpurt.prims.numpy_only import numpy_step

# Whether each test holds for a feature below, at or above the split, and for NaN. In the order of
# TreeEnsemble's codes. A member of a branch's set counts as being at its split.
TESTS = {
    "BRANCH_LEQ": (True, True, False, False),
    "BRANCH_LT": (True, False, False, False),
    "BRANCH_GTE": (False, True, True, False),
    "BRANCH_GT": (False, False, True, False),
    "BRANCH_EQ": (False, True, False, False),
    "BRANCH_NEQ": (True, False, True, True),
    "BRANCH_MEMBER": (False, True, False, False),
}
MEMBER = list(TESTS).index("BRANCH_MEMBER")
# In the order of TreeEnsemble's codes.
AGGREGATES: dict[str, np.ufunc] = {"AVERAGE": np.add, "SUM": np.add, "MIN": np.fmin, "MAX": np.fmax}

_BELOW, _AT, _MISSING = 0, 1, 3
# Rows go in batches of about this many walks, whose state then stays in the cache.
_WALKS = 1 << 16


@dataclass(frozen=True)
class TreeBranches:
    """The inner nodes of all trees, as parallel arrays. A link is a branch's index, or `~index` of a leaf."""

    features: NDArray
    tests: NDArray
    splits: NDArray
    missing_is_true: NDArray
    if_true: NDArray
    if_false: NDArray


@dataclass(frozen=True)
class LeafVotes:
    """The weight that each leaf adds to each target, as parallel arrays."""

    leaves: NDArray
    targets: NDArray
    weights: NDArray


def expect_indices(name: str, indices: NDArray, count: int) -> None:
    """Raises unless every index is from 0 to `count` - 1."""
    outside = indices[(indices < 0) | (indices >= count)]
    p.expect(not outside.size, f"{name} must lie below {count} and not below 0 (found {outside[:1]})")


def _expect_no_cycle(links: NDArray) -> None:
    """Raises if the links between branches form a cycle, found by peeling off branches with no parent."""
    parents = np.bincount(links[links >= 0], minlength=len(links))
    level = np.flatnonzero(parents == 0)
    while level.size:
        children, counts = np.unique(links[level][links[level] >= 0], return_counts=True)
        parents[children] -= counts
        level = children[parents[children] == 0]
    p.expect(not parents.any(), "the branches of a tree form a cycle")


class Forest:
    """A validated ensemble of decision trees."""

    def __init__(
        self,
        roots: NDArray,
        branches: TreeBranches,
        votes: LeafVotes,
        leaves: int,
        members: NDArray | None = None,
    ) -> None:
        """Links must be in range. `members` lists the set of each membership test, with NaN between sets."""
        expect_indices("the modes", branches.tests, len(TESTS))
        _expect_no_cycle(np.stack([branches.if_true, branches.if_false], 1))
        self._roots, self._features, self._splits = roots, branches.features, branches.splits.astype(FLOAT64)

        holds = np.array(list(TESTS.values()))[branches.tests]
        is_unordered = np.isnan(self._splits) & (branches.tests != MEMBER)
        holds[is_unordered] = holds[is_unordered, _MISSING:]
        holds[:, _MISSING] |= branches.missing_is_true != 0
        self._links = np.where(holds, branches.if_true[:, None], branches.if_false[:, None])

        self._is_set = branches.tests == MEMBER
        self._has_sets = self._is_set.any()
        self._members = self._sorted_members(np.empty(0) if members is None else members.astype(FLOAT64))

        order = np.argsort(votes.leaves, kind="stable")
        self._targets, self._weights = votes.targets[order], votes.weights[order].astype(FLOAT64)
        self._vote_counts = np.bincount(votes.leaves, minlength=leaves)
        self._first_votes = np.cumsum(self._vote_counts) - self._vote_counts

    def scores(self, rows: Tensor, targets: int, aggregate: str) -> Tensor:
        """Traces the aggregated votes for `rows`, as float64 [rows, targets]. No vote means a score of 0."""
        p.expect(aggregate in AGGREGATES, f"the aggregate function is not one of {', '.join(AGGREGATES)}")
        p.expect(targets > 0, f"there must be a target, and there are {targets}")
        expect_indices("the targets", self._targets, targets)
        expect_indices("the features", self._features, int(rows.shape[1]))
        trees = max(len(self._roots), 1)
        batch = max(_WALKS // trees, 1)

        def walk_forest(x: NDArray) -> NDArray:
            scores = np.empty((len(x), targets))
            for start in range(0, len(x), batch):
                reached = self._find_leaves(x[start : start + batch])
                scores[start : start + batch] = self._combine_votes(reached, targets, AGGREGATES[aggregate])
            return scores / trees if aggregate == "AVERAGE" else scores

        return numpy_step(walk_forest, [rows], (FLOAT64, (rows.shape[0], targets)))

    def _sorted_members(self, members: NDArray) -> NDArray:
        """Returns every set member paired with its branch, sorted, so that one search serves all sets."""
        is_gap = np.isnan(members)
        owners, sets = np.flatnonzero(self._is_set), np.cumsum(is_gap)[~is_gap]
        listed = is_gap.sum() + (not is_gap[-1:].all())
        p.expect(listed == len(owners), f"there are {listed} sets of members for {len(owners)} tests of them")
        return np.sort(_as_complex_keys(owners[sets], members[~is_gap]))

    def _find_leaves(self, x: NDArray) -> NDArray:
        """Returns the leaf that each row reaches in each tree."""
        reached = np.tile(self._roots, len(x))
        walks = np.flatnonzero(reached >= 0)
        at = reached[walks]
        while walks.size:
            values, splits = x[walks // len(self._roots), self._features[at]], self._splits[at]
            sides = np.add(values >= splits, values > splits, dtype=np.int8)
            if self._has_sets:
                in_set = self._is_set[at]
                sides[in_set] = np.where(self._are_members(at[in_set], values[in_set]), _AT, _BELOW)
            sides[np.isnan(values)] = _MISSING
            reached[walks] = at = self._links[at, sides]
            walks, at = walks[at >= 0], at[at >= 0]
        return ~reached.reshape(len(x), -1)

    def _are_members(self, branches: NDArray, values: NDArray) -> NDArray:
        """Whether each value is in the set of its branch's membership test."""
        pairs = _as_complex_keys(branches, values)
        return np.searchsorted(self._members, pairs, "right") > np.searchsorted(self._members, pairs)

    def _combine_votes(self, reached: NDArray, targets: int, combine: np.ufunc) -> NDArray:
        """Returns the scores [rows, targets] from the votes of the leaves that each row reached."""
        counts = self._vote_counts[reached]
        rows = np.repeat(np.arange(len(reached)), counts.sum(1))
        counts = counts.ravel()
        skipped = self._first_votes[reached.ravel()] - (np.cumsum(counts) - counts)
        votes = np.arange(len(rows), dtype=INT64) + np.repeat(skipped, counts)
        # `fmin` and `fmax` pass over NaN, which therefore stands for no vote.
        scores = np.full(len(reached) * targets, 0.0 if combine is np.add else np.nan)
        combine.at(scores, rows * targets + self._targets[votes], self._weights[votes])
        return (scores if combine is np.add else np.where(np.isnan(scores), 0, scores)).reshape(-1, targets)


def _as_complex_keys(branches: NDArray, values: NDArray) -> NDArray:
    """Packs (branch, value) pairs as complex numbers, which numpy sorts and searches lexicographically."""
    return np.stack([branches.astype(FLOAT64), values], 1).view(np.complex128).ravel()
