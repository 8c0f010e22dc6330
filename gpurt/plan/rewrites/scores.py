"""Matches attention's scores: the scale, soft cap and masks between `Q @ K` and the softmax."""

import math
from dataclasses import dataclass, field

from gpurt import dims
from gpurt import prims as p
from gpurt.dims import Shape
from gpurt.plan.rewrites.masks import FillMask
from gpurt.plan.rewrites.matching import operands_if, same_rows, scalar_value, scaled
from gpurt.prims import Node, Tensor

_MOST_TENSORS = 64  # that the search looks at
_LARGEST_SCALE = 2.0**24  # kernels hold the scale and the soft cap in float32, and divide one by the other


@dataclass
class ScoreFormula:
    """`masks(softcap * tanh(scale * qk / softcap))`, with no tanh where `softcap` is 0."""

    qk: Tensor
    scale: float = 1.0
    softcap: float = 0.0
    masks: list[tuple[Tensor | FillMask, Shape]] = field(default_factory=list)  # with the scores' shape there
    subtracted: list[Tensor] = field(default_factory=list)  # which are among the masks, negated
    obstacle: str | None = None  # a step that does not fit the formula

    @property
    def factors(self) -> list[Tensor]:
        """The two operands of the matmul: the queries and the transposed keys."""
        return operands_if(self.qk, p.MATMUL)

    @property
    def mask_operands(self) -> list[Tensor]:
        parts = (
            [mask.condition, mask.fill] if isinstance(mask, FillMask) else [mask] for mask, _ in self.masks
        )
        return [*(tensor for each in parts for tensor in each), *self.subtracted]

    def follow(self, node: Node, source: Tensor) -> None:
        """Adds one elementwise node, which reads the scores so far as `source`, to the formula."""
        (result,), inputs = node.outputs, node.operands
        op = node.attributes.get("op", node.primitive.name)
        scaling = scaled(result)
        if scaling and not self.masks and (scaling[1] > 0 or not self.softcap):
            self.scale *= scaling[1]
            self.softcap *= scaling[1]
            if not all(
                1 / _LARGEST_SCALE < abs(each) < _LARGEST_SCALE for each in (self.scale, self.softcap or 1)
            ):
                self.obstacle = f"the factor in {node.origin} is too far from 1"
        elif op == "tanh" and not self.masks and not self.softcap:
            self.softcap = 1.0
        elif op == "add":
            self.masks.append((inputs[inputs[0] is source], result.shape))
        elif op == "subtract" and inputs[0] is source:
            self.masks.append((-inputs[1], result.shape))
            self.subtracted.append(inputs[1])
        elif op == "where" and _is_non_nan_scalar(fill := inputs[1 + (inputs[1] is source)]):
            self.masks.append((FillMask(inputs[0], inputs[1] is source, fill), result.shape))
        else:
            self.obstacle = f"the fused kernel cannot apply the {op} in {node.origin}"


def _is_non_nan_scalar(x: Tensor) -> bool:
    return (value := scalar_value(x)) is not None and not math.isnan(value)


def _is_narrowed(x: Tensor, source: Tensor) -> bool:
    """Whether a cast from `source` to `x` may overflow, which would turn a finite mask into -inf."""
    while x is not source:
        if x.dtype != source.dtype and x.dtype.itemsize <= source.dtype.itemsize:
            return True
        x = operands_if(x, p.CAST)[0] if operands_if(x, p.CAST) else operands_if(x, p.RESHAPE)[0]
    return False


def match_scores(logits: Tensor) -> ScoreFormula | None:
    """Walks back from a softmax's input to a matmul, and returns the formula between them, if any."""
    seen: set[Tensor] = set()

    def search(viewed: Tensor) -> ScoreFormula | None:
        x = same_rows(viewed)
        if x.node is None or x in seen or len(seen) > _MOST_TENSORS:
            return None
        seen.add(x)
        if x.node.primitive is p.MATMUL:
            key = x.node.operands[1]
            is_linear_layer = key.constant is not None and key.rank == 2
            return None if is_linear_layer else ScoreFormula(x)
        for source in x.node.operands if x.node.primitive in (p.MAP, p.WHERE) else ():
            is_whole = source.dtype == x.dtype and dims.same(source.size, x.size)
            if is_whole and (scores := search(source)) is not None:
                scores.follow(x.node, source)
                if scores.masks and _is_narrowed(viewed, x):
                    scores.obstacle = "its masked scores are cast to a narrower type"
                return scores
        return None

    return search(logits)
