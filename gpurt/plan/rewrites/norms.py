"""Fuses layer norm and RMS norm from their decomposed forms, and then their scale and bias."""

from gpurt import dims, dtypes
from gpurt import prims as p
from gpurt.dims import Dim
from gpurt.dtypes import FLOAT64, DType
from gpurt.plan.rewrites.graph import NearMiss, RewriteGraph
from gpurt.plan.rewrites.matching import (
    cast_from,
    commuted_operands,
    is_about,
    is_same_computation,
    operands_if,
    scalar_value,
    scaled,
    unwidened,
)
from gpurt.prims import Node, Tensor


class _NormMatcher:
    """Matches the parts of a norm through float casts, and remembers the widest dtype that it meets."""

    def __init__(self, dtype: DType) -> None:
        self.widest = dtypes.widened(dtype)

    def uncast(self, x: Tensor) -> Tensor:
        """Returns `x` as it was before any float casts."""
        while True:
            self.widest = max(self.widest, x.dtype, key=lambda each: each.itemsize)
            if (source := cast_from(x)) is None:
                return x
            x = source

    def root_of(self, x: Tensor, exponent: float) -> Tensor | None:
        """Returns the base if `x` is its square root (0.5) or its reciprocal square root (-0.5)."""
        x = self.uncast(x)
        if (pair := operands_if(x, "power")) and scalar_value(pair[1]) == exponent:
            return self.uncast(pair[0])
        if exponent > 0:
            return next(map(self.uncast, operands_if(x, "sqrt")), None)
        pair = operands_if(x, "divide")
        return self.root_of(pair[1], 0.5) if pair and scalar_value(pair[0]) == 1 else None

    def mean_of(self, x: Tensor) -> tuple[Tensor, tuple[int, ...]] | None:
        """Returns the operand and the axes if `x` is a mean."""
        x = self.uncast(x)
        total, number = _divided_by_size(x) or scaled(x) or (None, 0)  # a divisor, or a factor
        node = None if total is None else self.uncast(total).node
        if node is None or node.primitive is not p.REDUCE or node.attributes["op"] != "sum":
            return None
        (terms,), axes = node.operands, node.attributes["axes"]
        count = dims.product(terms.shape[axis] for axis in axes)
        if isinstance(number, dims.Sym):
            is_mean = dims.same(number, count)
        else:
            is_mean = isinstance(count, int) and is_about(number * count, 1, node.outputs[0].dtype)
        return (terms, axes) if is_mean else None

    def uncentered(self, x: Tensor) -> Tensor | None:
        """Returns `y` if `x` is `y - mean(y)` over the last axis."""
        pair = operands_if(x, "subtract")
        mean = self.mean_of(pair[1]) if pair else None
        if mean is None or mean[1] != (x.rank - 1,):
            return None
        return unwidened(pair[0]) if is_same_computation(unwidened(mean[0]), unwidened(pair[0])) else None


def _divided_by_size(x: Tensor) -> tuple[Tensor, Dim] | None:
    """Returns the dividend and the size if `x` is a division by a size that changes from run to run."""
    pair = operands_if(x, "divide")
    size = operands_if(pair[1], p.CAST) if pair and pair[1].rank == 0 else []
    return (pair[0], size[0].host.item()) if size and size[0].host is not None else None


def fuse_norm(node: Node, graph: RewriteGraph) -> Tensor | None:
    """Rewrites `x / sqrt(mean(x * x) + epsilon)` as an RMS norm, or as a layer norm if `x` is centred."""
    (result,) = node.outputs
    if result.dtype not in dtypes.FLOATS:
        return None
    matcher = _NormMatcher(result.dtype)
    forms = [(*pair, -0.5) for pair in commuted_operands(result, "multiply")]
    if pair := operands_if(result, "divide"):
        forms.append((pair[0], pair[1], 0.5))
    for x, root, exponent in forms:
        base = matcher.root_of(root, exponent)
        if base is None or not dims.same_shape(x.shape, result.shape):
            continue
        with_epsilon = [(a, scalar_value(b)) for a, b in commuted_operands(base, "add")]
        for variance, epsilon in [(base, 0.0), *with_epsilon]:
            mean = matcher.mean_of(variance)
            if mean is None or epsilon is None:
                continue
            factors = operands_if(matcher.uncast(mean[0]), "multiply")
            if factors and all(is_same_computation(unwidened(each), unwidened(x)) for each in factors):
                return _build_norm(graph, matcher, result, [x, *factors], mean[1], epsilon)
    return None


def _build_norm(
    graph: RewriteGraph,
    matcher: _NormMatcher,
    result: Tensor,
    uses: list[Tensor],
    axes: tuple[int, ...],
    epsilon: float,
) -> Tensor:
    """Builds the fused norm that replaces `result`, or raises `NearMiss` with the obstacle."""
    if axes != (result.rank - 1,):
        raise NearMiss("it is not fused as a norm, because its mean is not over the last axis alone")
    if graph.escapes(result, uses):
        raise NearMiss("it is not fused as a norm, because something else reads its variance")
    x = unwidened(uses[0])
    uncentered = matcher.uncentered(x)
    x, center = (x, False) if uncentered is None else (uncentered, True)
    x = x if dtypes.widened(x.dtype) == matcher.widest else p.cast(x, matcher.widest)
    return p.normalize(x, None, None, epsilon=epsilon, center=center, dtype=result.dtype)


def fold_into_norm(node: Node, graph: RewriteGraph) -> Tensor | None:
    """Folds a scale, a bias or a narrowing cast into the norm that it follows."""
    (result,) = node.outputs
    op = node.attributes.get("op")
    for normed, other in zip(node.operands, reversed(node.operands), strict=True):
        norm = normed.node
        if norm is None or norm.primitive is not p.NORMALIZE or graph.readers(normed) != [node]:
            continue
        x, (_, weight, bias) = norm.operands[0], norm.inputs
        if op is None:
            if cast_from(result) is None or result.dtype.itemsize >= normed.dtype.itemsize:
                continue
        elif bias is not None or not _is_vector_for(other, normed) or x.dtype != other.dtype == FLOAT64:
            continue
        elif op == "add":
            bias = p.reshape(other, x.shape[-1:])
        elif op == "multiply" and weight is None:
            weight = p.reshape(other, x.shape[-1:])
        else:
            continue
        return p.normalize(x, weight, bias, **{**norm.attributes, "dtype": result.dtype})
    return None


def _is_vector_for(vector: Tensor, rows: Tensor) -> bool:
    """Whether `vector` can be a norm's scale or bias for `rows`.

    Data of a higher rank cannot, since it would be a vector only at a batch of one.
    """
    is_fixed = vector is not rows and (vector.rank == 1 or vector.constant is not None)
    along_rows = (*[1] * (vector.rank - 1), rows.shape[-1])
    return is_fixed and vector.rank <= rows.rank and dims.same_shape(vector.shape, along_rows)
