"""The masks between attention's scores and its softmax, as the one bias that the fused primitive takes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from gpurt import dims, dtypes
from gpurt import prims as p
from gpurt.dims import Dim
from gpurt.dtypes import DType
from gpurt.plan.rewrites.cases import as_cases
from gpurt.plan.rewrites.graph import NearMiss
from gpurt.plan.rewrites.matching import MAX_DEPTH, number, operands, unwidened
from gpurt.plan.rewrites.ramps import Ramps
from gpurt.prims import Tensor

# A key with a score this low weighs nothing beside one that is not masked. It is float16's lowest.
_HIDES = -65504.0
# Adding this to a score leaves nothing of the score, in float32.
_ABSORBS = -1e30


class Choice(NamedTuple):
    """`where(condition == keeps, scores, fill)`."""

    condition: Tensor
    keeps: bool
    fill: Tensor


class Masking(NamedTuple):
    bias: Tensor | None = None
    diagonal: Dim | None = None  # row s sees no key after s + diagonal
    scored: Tensor | None = None  # the rows that keep any score; in the others all keys weigh the same


def combine(masks: Sequence[Tensor | Choice], width: Dim, total: Dim) -> Masking:
    """`masks` are of rank 4, in the order in which they are applied. A tensor is added to the scores."""
    biases: list[Tensor] = []
    diagonal = None
    for position, mask in enumerate(masks):
        choice = mask if isinstance(mask, Choice) else as_choice(mask)
        if choice is None:
            assert isinstance(mask, Tensor)
            if number(mask) != 0:
                biases.append(mask)
            continue
        fill, terms = number(choice.fill), _terms(choice.condition, choice.keeps, MAX_DEPTH)
        assert fill is not None
        # A finite fill still shows in a row that another mask hides whole, and a later choice overwrites any.
        is_final = fill == -math.inf and not any(isinstance(each, Choice) for each in masks[position + 1 :])
        if diagonal is None and (is_final or (fill <= _HIDES and len(masks) == len(terms) == 1)):
            for index, term in enumerate(terms):
                if (diagonal := _diagonal(term, width, total)) is not None:
                    del terms[index]
                    break
        if not terms:
            continue
        keep = _conjunction(terms)
        if isinstance(mask, Choice) and fill > _ABSORBS:
            if fill > _HIDES or position < len(masks) - 1:
                raise NearMiss(f"its mask replaces scores with {fill:g}, which may not hide them")
            if biases:
                raise NearMiss(f"its mask replaces scores with {fill:g}, and an earlier bias may go lower")
            scored = p.reduce("max", keep, [3])
            hidden = p.where(keep, p.scalar(0, choice.fill.dtype), -math.inf)
            return Masking(p.where(scored, hidden, 0), diagonal, scored)
        if isinstance(mask, Choice):
            biases = [p.where(keep, _total(biases, choice.fill.dtype), fill)]
        else:
            biases.append(p.where(keep, p.scalar(0, mask.dtype), fill))
    return Masking(_total(biases, biases[0].dtype) if biases else None, diagonal)


def narrowed(bias: Tensor, dtype: DType) -> Tensor | None:
    """The bias in `dtype`, if that holds its values exactly."""
    if unwidened(bias).dtype == dtype:
        return unwidened(bias)
    parts = operands(bias, p.WHERE)
    if parts and all(number(each) is not None for each in parts[1:]):
        values = [p.cast(each, dtype) for each in parts[1:]]
        if list(map(number, values)) == list(map(number, parts[1:])):
            return p.where(parts[0], *values)
    return None


def as_choice(bias: Tensor) -> Choice | None:
    """A bias that is 0 or one other number, by a condition."""
    cases = as_cases(bias)
    if cases is None or cases.condition is None or 0 not in cases.values:
        return None
    keeps = bool(cases.values[0] == 0)
    return Choice(cases.condition, keeps, p.scalar(float(cases.values[int(keeps)]), bias.dtype))


def _with_rank_4(x: Tensor) -> Tensor:
    return p.reshape(x, (*[1] * (4 - x.rank), *x.shape))


class _Term(NamedTuple):
    condition: Tensor
    holds: bool


def _terms(condition: Tensor, holds: bool, depth: int) -> list[_Term]:
    """Those of which the condition is the conjunction, less any that are always met."""
    cases = as_cases(condition)
    assert cases is not None
    if (cases.values == holds).all():
        return []
    if cases.condition is not None and cases.values[0] != cases.values[1]:
        condition, holds = cases.condition, holds == bool(cases.values[0])
    if Ramps().verdict(condition) is holds:
        return []
    parts = operands(condition, "and" if holds else "or")
    if depth and parts:
        return [term for part in parts for term in _terms(part, holds, depth - 1)]
    return [_Term(condition, holds)]


def _diagonal(term: _Term, width: Dim, total: Dim) -> Dim | None:
    """If the term is a causal mask under which every row sees a key."""
    margin = Ramps().margin(term.condition)
    if margin is None or not dims.same_shape(margin.shape[-2:], (width, total)):
        return None
    sign = 1 if term.holds else -1
    strides = [sign * stride for stride in margin.broadcast(margin.shape).strides]
    diagonal = margin.offset if term.holds else -margin.offset - 1
    is_causal = dims.same_shape(strides, (*[0] * (len(strides) - 2), 1, -1))
    return diagonal if is_causal and diagonal >= 0 else None


def _conjunction(terms: Sequence[_Term]) -> Tensor:
    first, *others = (_viewed_first(term.condition) for term in terms)
    keep = first if terms[0].holds else ~first
    for term, other in zip(terms[1:], others, strict=True):
        keep = keep & (other if term.holds else ~other)
    return _with_rank_4(keep)


def _viewed_first(condition: Tensor) -> Tensor:
    """Of rank 4, and reshaped before it is cast, so that the cast joins the chain that follows."""
    source = p.unreshaped(condition)
    if source.node is None or source.node.primitive is not p.CAST:
        return _with_rank_4(condition)
    return p.cast(_with_rank_4(p.reshape(source.node.operands[0], condition.shape)), condition.dtype)


def _total(biases: Sequence[Tensor], dtype: DType) -> Tensor:
    """In `dtype`, or in a wider type where a bias has one."""
    types = {dtype, *(each.dtype for each in biases)}
    if len(types) > 1:
        dtype = dtypes.FLOAT64 if dtypes.FLOAT64 in types else dtypes.FLOAT32
    first, *others = [p.cast(each, dtype) for each in biases] or [p.scalar(0, dtype)]
    return sum(others, first)
