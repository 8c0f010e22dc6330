"""Converts the masks between attention's scores and its softmax to the fused primitive's operands.

Any series of additions and `Where`s comes to one bias, which is added, and one fill, which replaces.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from gpurt import dims, dtypes
from gpurt import prims as p
from gpurt.dims import Dim
from gpurt.dtypes import DType
from gpurt.plan.rewrites.affine_indices import AffineAnalysis
from gpurt.plan.rewrites.matching import MAX_DEPTH, kind_of, operands_if, scalar_value, scaled, unwidened
from gpurt.plan.rewrites.two_valued import as_two_valued
from gpurt.prims import Tensor
from gpurt.prims.tape import apply

# Ordinary scores are far smaller than a fill of float16's lowest number, so its keys can usually be skipped.
_HIGHEST_SKIPPED = -65504.0
_AFTER_A_SUM = (p.MAP, p.WHERE, p.RESHAPE, p.PERMUTE, p.SLICE, p.BROADCAST)


class FillMask(NamedTuple):
    """A mask that replaces scores: `where(condition == keeps, scores, fill)`."""

    condition: Tensor
    keeps: bool
    fill: Tensor


class CombinedMask(NamedTuple):
    """All of one attention's masks, as an additive bias, a replacing fill and a causal diagonal."""

    bias: Tensor | None = None
    fill: Tensor | None = None  # NaN where the score stays
    diagonal: Dim | None = None  # row s masks the keys after s + diagonal, with one of the next two
    future_bias: float = 0.0
    future_fill: float = math.nan


def combine(masks: Sequence[Tensor | FillMask], q_length: Dim, kv_length: Dim) -> CombinedMask:
    """Merges rank-4 masks, given in the order of use, and extracts a causal mask where that is exact.

    A plain tensor is added to the scores.
    """
    masks = [mask for mask in masks if isinstance(mask, FillMask) or scalar_value(mask) != 0]
    causal = CombinedMask()
    biases: list[Tensor] = []
    replacement: FillMask | None = None  # all the `Where`s so far, with what has been added to their fills
    for position, mask in enumerate(masks):
        if choice := mask if isinstance(mask, FillMask) else as_fill_mask(mask):
            value, terms = scalar_value(choice.fill), _terms(choice.condition, choice.keeps, MAX_DEPTH)
            assert value is not None
            is_alone = len(masks) == len(terms) == 1 and value <= _HIGHEST_SKIPPED
            may_skip = causal.diagonal is None and (is_alone or _is_final(masks, position, value))
            if may_skip and (diagonal := _pop_diagonal(terms, q_length, kv_length)) is not None:
                effect = (0.0, value) if isinstance(mask, FillMask) else (value, math.nan)
                causal = CombinedMask(None, None, diagonal, *effect)
            if not terms:
                continue
            keep = _conjunction(terms)
            if isinstance(mask, FillMask):
                replacement = _compose_fills(replacement, keep, p.scalar(value, mask.fill.dtype))
                continue
            mask = p.where(keep, p.scalar(0, mask.dtype), value)
        assert isinstance(mask, Tensor)
        biases.append(mask)
        if replacement is not None:
            replacement = replacement._replace(fill=_sum_biases([replacement.fill, mask]))
    fill = None if replacement is None else p.where(replacement.condition, math.nan, replacement.fill)
    return causal._replace(bias=_sum_biases(biases) if biases else None, fill=fill)


def _is_final(masks: Sequence[Tensor | FillMask], position: int, value: float) -> bool:
    """Whether the mask at `position` leaves its masked scores at -inf, whatever the others hold."""

    def is_below_infinity(bias: Tensor) -> bool:
        cases = as_two_valued(bias)
        return cases is not None and bool((cases.values < math.inf).all())

    earlier, later = masks[:position], masks[position + 1 :]
    if value != -math.inf or any(isinstance(each, FillMask) for each in later):
        return False
    others = later if isinstance(masks[position], FillMask) else [*earlier, *later]
    return all(is_below_infinity(each.fill if isinstance(each, FillMask) else each) for each in others)


def _compose_fills(earlier: FillMask | None, keep: Tensor, fill: Tensor) -> FillMask:
    """Composes an earlier fill mask with a later one."""
    if earlier is None:
        return FillMask(keep, True, fill)
    return FillMask(earlier.condition & keep, True, p.where(keep, *_promoted([earlier.fill, fill])))


def unrounded(mask: Tensor | FillMask) -> Tensor | FillMask:
    """Recomputes a float16 bias in float32 if it is a sum or a multiple, which could overflow."""

    @functools.cache
    def in_float32(x: Tensor, depth: int) -> Tensor:
        maker = x.node or x.constant
        if x.dtype != dtypes.FLOAT16 or not depth or maker is None or maker.primitive not in _AFTER_A_SUM:
            return x
        sources = [each for each in maker.inputs if each is not None]
        wide = [in_float32(each, depth - 1) for each in sources]
        is_sum = kind_of(maker) in ("add", "subtract") and all(scalar_value(each) is None for each in sources)
        if not (is_sum or is_scaled_up(x)) and all(each.dtype != dtypes.FLOAT32 for each in wide):
            return x
        wide = [p.widen(each) if each.dtype == dtypes.FLOAT16 else each for each in wide]
        return apply(maker.primitive, wide, (dtypes.FLOAT32, x.shape), **maker.attributes)

    return mask if isinstance(mask, FillMask) else in_float32(mask, MAX_DEPTH)


def is_scaled_up(mask: Tensor) -> bool:
    """Whether it is a multiple of another mask, which may be at the end of float16's range already."""
    source, factor = scaled(mask) or (mask, 1)
    while (maker := source.node or source.constant) is not None and maker.primitive is not None:
        if maker.primitive is p.CAST or kind_of(maker) == "subtract":
            return False  # zeros and ones, as in `(1 - keep) * lowest`
        if not maker.primitive.is_view or maker.inputs[0] is None:
            break
        source = maker.inputs[0]
    return abs(factor) > 1


def narrowed(mask: Tensor, dtype: DType) -> Tensor | None:
    """Returns a bias or a fill in `dtype` if that holds its values exactly, and otherwise None."""
    if unwidened(mask).dtype == dtype:
        return unwidened(mask)
    parts = operands_if(mask, p.WHERE)
    if parts and all(scalar_value(each) is not None for each in parts[1:]):
        values = [p.cast(each, dtype) for each in parts[1:]]
        if [repr(scalar_value(x)) for x in values] == [repr(scalar_value(x)) for x in parts[1:]]:  # or NaN
            return p.where(parts[0], *values)
    return None


def as_fill_mask(bias: Tensor) -> FillMask | None:
    """Expresses a bias that is either 0 or one other number as a condition and that number."""
    cases = as_two_valued(bias)
    if cases is None or cases.condition is None or 0 not in cases.values:
        return None
    keeps = bool(cases.values[0] == 0)
    return FillMask(cases.condition, keeps, p.scalar(float(cases.values[int(keeps)]), bias.dtype))


def _with_rank_4(x: Tensor) -> Tensor:
    return p.reshape(x, (*[1] * (4 - x.rank), *x.shape))


class _Conjunct(NamedTuple):
    condition: Tensor
    holds: bool


def _terms(condition: Tensor, holds: bool, depth: int) -> list[_Conjunct]:
    """Splits `condition == holds` into a conjunction of terms, dropping those that are always true."""
    cases = as_two_valued(condition)
    assert cases is not None
    if (cases.values == holds).all():
        return []
    if cases.condition is not None and cases.values[0] != cases.values[1]:
        condition, holds = cases.condition, holds == bool(cases.values[0])
    if AffineAnalysis().uniform_value(condition) is holds:
        return []
    parts = operands_if(condition, "and" if holds else "or")
    if depth and parts:
        return [term for part in parts for term in _terms(part, holds, depth - 1)]
    return [_Conjunct(condition, holds)]


def _pop_diagonal(terms: list[_Conjunct], q_length: Dim, kv_length: Dim) -> Dim | None:
    """Removes the first causal term from `terms`, and returns its diagonal offset."""
    for index, term in enumerate(terms):
        if (diagonal := _diagonal(term, q_length, kv_length)) is not None:
            del terms[index]
            return diagonal
    return None


def _diagonal(term: _Conjunct, q_length: Dim, kv_length: Dim) -> Dim | None:
    """Returns the diagonal offset if the term is a causal mask under which every row sees a key."""
    margin = AffineAnalysis().margin(term.condition)
    if margin is None or not dims.same_shape(margin.shape[-2:], (q_length, kv_length)):
        return None
    sign = 1 if term.holds else -1
    strides = [sign * stride for stride in margin.broadcast(margin.shape).strides]
    diagonal = margin.offset if term.holds else -margin.offset - 1
    is_causal = dims.same_shape(strides, (*[0] * (len(strides) - 2), 1, -1))
    return diagonal if is_causal and diagonal >= 0 else None


def _conjunction(terms: Sequence[_Conjunct]) -> Tensor:
    """Returns the logical and of the terms, at rank 4."""
    first, *others = (_reshape_before_cast(term.condition) for term in terms)
    keep = first if terms[0].holds else ~first
    for term, other in zip(terms[1:], others, strict=True):
        keep = keep & (other if term.holds else ~other)
    return _with_rank_4(keep)


def _reshape_before_cast(condition: Tensor) -> Tensor:
    """Reshapes a condition to rank 4 before any cast, so that the cast fuses with its readers."""
    source = p.unreshaped(condition)
    if source.node is None or source.node.primitive is not p.CAST:
        return _with_rank_4(condition)
    return p.cast(_with_rank_4(p.reshape(source.node.operands[0], condition.shape)), condition.dtype)


def _promoted(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Casts the tensors to one float type that holds them all."""
    types = {each.dtype for each in tensors}
    if len(types) == 1:
        return list(tensors)
    return [p.cast(each, dtypes.FLOAT64 if dtypes.FLOAT64 in types else dtypes.FLOAT32) for each in tensors]


def _sum_biases(biases: Sequence[Tensor]) -> Tensor:
    """Sums biases, in float32 if they are float16: two of its lowest number would overflow."""
    if len(biases) > 1:
        biases = [p.widen(each) if each.dtype == dtypes.FLOAT16 else each for each in biases]
    first, *others = _promoted(biases)
    return sum(others, first)
