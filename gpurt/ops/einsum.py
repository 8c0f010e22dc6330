"""Einsum, contracted two operands at a time by matmuls."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple, TypeAlias

from gpurt import dims, dtypes
from gpurt import prims as p
from gpurt.dims import Dim
from gpurt.errors import InvalidArgument
from gpurt.ops.registry import operator
from gpurt.prims import Tensor

# A letter, or an axis of the ellipsis, counted from its end as a negative number.
Label: TypeAlias = str | int

_TERM = re.compile(r"([A-Za-z]*)(\.\.\.)?([A-Za-z]*)")
# The cheapest pair is sought among this many operands, so that planning stays linear in their number.
_CANDIDATES = 12


class _EinsumTerm(NamedTuple):
    """An operand of an einsum, with a label for each axis."""

    tensor: Tensor
    labels: list[Label]

    def with_grouped_axes(self, *groups: Sequence[Label]) -> Tensor:
        """Permutes and reshapes to one axis for each group of labels. A label that it lacks has size 1."""
        extents = dict(zip(self.labels, self.tensor.shape, strict=True))
        order = [self.labels.index(label) for group in groups for label in group if label in extents]
        shape = [dims.product(extents.get(label, 1) for label in group) for group in groups]
        return p.reshape(p.permute(self.tensor, order), shape)


@operator("Einsum", since=12)
def einsum(*operands: Tensor, equation: str) -> Tensor:
    dtype = p.common_type(operands)
    p.expect_type("an operand", operands[0], dtypes.NUMBERS)
    inputs, output = _parse_equation(equation, [operand.rank for operand in operands])
    extents: dict[Label, Dim] = {}
    for operand, labels in zip(operands, inputs, strict=True):
        for label, extent in zip(labels, operand.shape, strict=True):
            (extents[label],) = p.broadcast_shapes([extents.get(label, 1)], [extent])

    # Half precision is rounded once, so only a lone matmul is done in it.
    widen = len(operands) > 2
    terms = list(map(_simplify, map(p.widen, operands) if widen else operands, inputs))
    uses = Counter(itertools.chain(output, *(term.labels for term in terms)))
    terms = [_sum_over_labels(term, [label for label in term.labels if uses[label] == 1]) for term in terms]
    while len(terms) > 1:
        first, second = _cheapest_pair(terms[:_CANDIDATES], uses, extents)
        b, a = terms.pop(second), terms[first]
        terms[first] = _contract(a, b, _contracted_labels(a, b, uses), extents)
        uses.subtract(a.labels + b.labels)
        uses.update(terms[first].labels)
    return p.cast(terms[0].with_grouped_axes(*([label] for label in output)), dtype)


def _parse_equation(equation: str, ranks: Sequence[int]) -> tuple[list[list[Label]], list[Label]]:
    """Returns the labels of each operand's axes, and of the result's."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    *terms, result = [_TERM.fullmatch(term) for term in (*left.split(","), right)]
    p.expect(len(terms) == len(ranks), f"the equation {equation!r} is not one of {len(ranks)} operands")
    inputs: list[list[Label]] = []
    for term, rank in zip(terms, ranks, strict=True):
        spare = -1 if term is None else rank - len(term[1] + term[3])
        if term is None or spare < 0 or (spare > 0 and not term[2]):
            raise InvalidArgument(f"the equation {equation!r} does not fit operands of ranks {list(ranks)}")
        inputs.append([*term[1], *range(-spare, 0), *term[3]])

    uses = Counter(itertools.chain(*inputs))
    ellipsis = sorted(label for label in uses if isinstance(label, int))
    if not arrow:
        return inputs, [*ellipsis, *sorted(key for key in uses if isinstance(key, str) and uses[key] == 1)]
    output: list[Label] = [*result[1], *(ellipsis if result[2] else []), *result[3]] if result else []
    is_valid = result and len(set(output)) == len(output) and set(output) <= set(uses)
    p.expect(is_valid, f"the equation {equation!r} has a bad result")
    return inputs, output


def _simplify(x: Tensor, labels: Sequence[Label]) -> _EinsumTerm:
    """Drops axes of size 1, which broadcast, and takes the diagonal for each repeated label."""
    for label, extent in zip(labels, x.shape, strict=True):
        p.expect(extent == x.shape[labels.index(label)], f"a diagonal of {dims.show(x.shape)} is not square")
    kept = [axis for axis, extent in enumerate(x.shape) if extent != 1]
    x, labels = p.reshape(x, [x.shape[axis] for axis in kept]), [labels[axis] for axis in kept]
    distinct = list(dict.fromkeys(labels))
    if len(distinct) < len(labels):
        ranges = [
            p.iota(x.shape[labels.index(label)], axis, len(distinct)) for axis, label in enumerate(distinct)
        ]
        x = p.gather_at(x, [ranges[distinct.index(label)] for label in labels])
    return _EinsumTerm(x, distinct)


def _sum_over_labels(term: _EinsumTerm, labels: Sequence[Label]) -> _EinsumTerm:
    if not labels:
        return term
    total = p.reduce("sum", term.tensor, [term.labels.index(label) for label in labels])
    kept = {label: size for label, size in zip(term.labels, total.shape, strict=True) if label not in labels}
    return _EinsumTerm(p.reshape(total, list(kept.values())), list(kept))


def _contracted_labels(a: _EinsumTerm, b: _EinsumTerm, uses: Counter[Label]) -> list[Label]:
    """Returns the labels that these two operands share and nothing else needs."""
    return [label for label in a.labels if label in b.labels and uses[label] == 2]


def _cheapest_pair(
    terms: Sequence[_EinsumTerm], uses: Counter[Label], extents: dict[Label, Dim]
) -> tuple[int, int]:
    """Returns the indices of the pair whose contraction frees the most memory, then takes the least work."""

    def size(labels: Collection[Label]) -> int:
        return math.prod(dims.upper_bound(extents[label]) for label in labels)

    def cost(pair: tuple[int, int]) -> tuple[int, int]:
        a, b = terms[pair[0]], terms[pair[1]]
        labels = {*a.labels, *b.labels}
        kept = labels - set(_contracted_labels(a, b, uses))
        return size(kept) - size(a.labels) - size(b.labels), size(labels)

    return min(itertools.combinations(range(len(terms)), 2), key=cost)


def _contract(
    a: _EinsumTerm, b: _EinsumTerm, summed: Sequence[Label], extents: dict[Label, Dim]
) -> _EinsumTerm:
    """Multiplies two operands and sums over the `summed` labels, by a matmul if there are any."""
    if a.tensor.dtype != b.tensor.dtype:  # one of them is a sum, and so is wider already
        a, b = (_EinsumTerm(p.widen(term.tensor), term.labels) for term in (a, b))
    if not summed:
        labels = list(dict.fromkeys(a.labels + b.labels))
        axes = [[label] for label in labels]
        return _EinsumTerm(a.with_grouped_axes(*axes) * b.with_grouped_axes(*axes), labels)
    batch = [label for label in a.labels if label in b.labels and label not in summed]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    axes, labels = [[label] for label in batch], batch + rows + columns
    product = p.matmul(a.with_grouped_axes(*axes, rows, summed), b.with_grouped_axes(*axes, summed, columns))
    return _EinsumTerm(p.reshape(product, [extents[label] for label in labels]), labels)
