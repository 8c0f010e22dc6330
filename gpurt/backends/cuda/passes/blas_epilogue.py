"""Matches an elementwise chain to cuBLASLt's epilogue: `activation(alpha * matmul + beta * C + bias)`."""

from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from gpurt import dims, dtypes, prims
from gpurt.plan.elementwise_fusion import ElementwiseChain, is_immediate
from gpurt.prims import Node, Tensor

_Terms: TypeAlias = dict[Tensor, float]  # the factor of each term


@dataclass(frozen=True)
class BlasEpilogue:
    """The terms of a BLAS epilogue. Its tensors have the dtype of the chain's output."""

    alpha: float = 1.0
    beta: float = 0.0
    residual: Tensor | None = None  # of the matmul's shape
    bias: Tensor | None = None  # a constant, with an element for each column
    gelu: bool = False  # in its tanh form


def match_chain(chain: ElementwiseChain, matmul: Tensor) -> BlasEpilogue | str:
    """Returns the BLAS epilogue that equals the chain up to rounding, or the reason why there is none."""
    if chain.extra_results:
        return "it has several results"
    assert matmul.node is not None
    dtype = chain.result.dtype
    if dtype not in (matmul.dtype, matmul.node.operands[0].dtype):
        return "it changes the type"
    sums = _linear_values(chain)
    if chain.result in sums:
        return _assign_terms(sums[chain.result], matmul, dtype, gelu=False)
    last = chain.nodes[-1]
    if last.primitive is prims.CAST and (widened := last.operands[0].node) in chain.nodes:
        last = widened
    if _op_name(last) == "gelu_tanh" and last.operands[0] in sums:
        return _assign_terms(sums[last.operands[0]], matmul, dtype, gelu=True)
    return "it is more than a scale, a bias, a residual and GELU's tanh form"


def _linear_values(chain: ElementwiseChain) -> dict[Tensor, _Terms]:
    """Returns the chain's values that are linear combinations of its operands, each used at most once."""
    exact = (chain.result.dtype, dtypes.widened(chain.result.dtype))
    sums = {each: {each: 1.0} for each in chain.operands if each.dtype in exact and not is_immediate(each)}
    for node in chain.nodes:
        terms = _linear_combination(node, [sums.get(operand) for operand in node.operands])
        # BLAS does not read a term whose factor is zero, so a NaN in it would be lost.
        if terms and node.outputs[0].dtype in exact and all(map(_is_safe_factor, terms.values())):
            sums[node.outputs[0]] = terms
    return sums


def _is_safe_factor(factor: float) -> bool:
    return 1e-30 < abs(factor) < 1e30


def _linear_combination(node: Node, operands: list[_Terms | None]) -> _Terms | None:
    """Returns the node's output as a linear combination, given those of its inputs, or None."""

    def times(terms: _Terms, factor: float) -> _Terms:
        return {tensor: value * factor for tensor, value in terms.items()}

    def scaled(terms: _Terms, factor: float) -> _Terms | None:
        """Scales a sum, unless a factor above 1 could overflow its terms and not their total."""
        return times(terms, factor) if abs(factor) <= 1 or len(terms) == 1 else None

    match _op_name(node), operands, [_float_immediate(each) for each in node.operands]:
        case "cast", [terms], _:
            return terms
        case "add" | "subtract" as op, [dict(left), dict(right)], _ if left.keys().isdisjoint(right):
            return left | times(right, 1 if op == "add" else -1)
        case ("multiply", [dict(terms), _], [_, float(by)]) | ("multiply", [_, dict(terms)], [float(by), _]):
            return scaled(terms, by)
        case "divide", [dict(terms), _], [_, float(by)] if by:
            return scaled(terms, 1 / by)
    return None


def _assign_terms(terms: _Terms, matmul: Tensor, dtype: dtypes.DType, *, gelu: bool) -> BlasEpilogue | str:
    """Assigns a sum's terms to the bias and the residual, or returns why they do not fit."""
    beta, residual, bias = 0.0, None, None
    for term, factor in terms.items():
        if term is matmul:
            continue
        widening = term.made_by(prims.CAST) if term.constant is not None else None
        if term.dtype != dtype and widening:
            term = widening[0]
        if term.dtype != dtype:
            return "it adds a tensor of another type"
        is_row = term.rank and dims.same(term.size, term.shape[-1]) and dims.same(term.size, matmul.shape[-1])
        # A larger factor could overflow the bias, and not the sum.
        if bias is None and term.constant is not None and is_row and abs(factor) <= 1:
            bias = term if factor == 1 else prims.cast(prims.widen(term) * factor, term.dtype)
        elif residual is None and dims.same_shape(term.shape, matmul.shape):
            beta, residual = factor, term
        else:
            return "it adds more than a constant row and one tensor of the matmul's shape"
    return BlasEpilogue(terms[matmul], beta, residual, bias, gelu)


def _op_name(node: Node) -> str:
    return str(node.attributes.get("op", node.primitive.name))


def _float_immediate(tensor: Tensor) -> float | None:
    is_number = is_immediate(tensor) and tensor.dtype in dtypes.FLOATS
    return float(prims.known_value(tensor).astype(np.float64).flat[0]) if is_number else None
