"""Operators that ONNX defines as a function of others. One with no registered code runs as its body."""

import onnx

from gpurt.ops.registry import find, names


def function_schema(domain: str, name: str, opset: int) -> onnx.defs.OpSchema | None:
    """Returns the operator's schema if it has a function body, and otherwise None."""
    if not onnx.defs.has(name, opset, domain):
        return None
    schema = onnx.defs.get_schema(name, opset, domain)
    return schema if _has_body(schema) else None


def implements(domain: str, name: str, opset: int) -> bool:
    """Whether gpurt can run the operator in this opset, by registered code or by its function body."""
    return find(domain, name, opset) is not None or function_schema(domain, name, opset) is not None


def function_names() -> list[tuple[str, str]]:
    """Returns the domain and name of every operator that runs only as its function body."""
    with_body = {(schema.domain, schema.name) for schema in onnx.defs.get_all_schemas() if _has_body(schema)}
    return sorted(with_body - set(names()))


def _has_body(schema: onnx.defs.OpSchema) -> bool:
    return bool(schema.has_function or schema.has_context_dependent_function)  # type: ignore[attr-defined]
