"""Naming a node in a message, and recognising Constant nodes."""

import onnx_ir as ir


def describe_node(node: ir.Node) -> str:
    if node.name:
        return f"{node.op_type} node {node.name!r}"
    output = next((value.name for value in node.outputs if value.name), "")
    return f"{node.op_type} node that makes {output!r}"


def is_constant(node: ir.Node) -> bool:
    return (node.domain, node.op_type) == ("", "Constant")
