"""Lowers views. A view changes strides, and copies only where no strides express it."""

from gpurt import prims
from gpurt.backends.cuda.builder import StepBuilder
from gpurt.backends.cuda.ops.registry import lowers
from gpurt.prims import Node


@lowers(prims.RESHAPE)
def lower_reshape(builder: StepBuilder, node: Node) -> None:
    source, (tensor,) = builder.view(node.operands[0]), node.outputs
    if view := source.reshape(tensor.shape):
        builder.alias(tensor, view)
    elif target := builder.strided_result(tensor, builder.formats.preferred(tensor)).reshape(source.shape):
        builder.copy(target, source)
    else:
        builder.alias(tensor, builder.reshaped(source, tensor.shape))


@lowers(prims.PERMUTE)
def lower_permute(builder: StepBuilder, node: Node) -> None:
    builder.alias(node.outputs[0], builder.view(node.operands[0]).permute(**node.attributes))


@lowers(prims.SLICE)
def lower_slice(builder: StepBuilder, node: Node) -> None:
    builder.alias(node.outputs[0], builder.view(node.operands[0]).slice(**node.attributes))


@lowers(prims.BROADCAST)
def lower_broadcast(builder: StepBuilder, node: Node) -> None:
    builder.alias(node.outputs[0], builder.view(node.operands[0]).broadcast(**node.attributes))
