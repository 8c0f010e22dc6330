"""The tables, as Markdown."""

import collections
import itertools

from gpurt import ops
from gpurt.ops.functions import function_names
from tests.ops.table.probing import UNTYPED, has_cuda_kernels, operators, working_nodes

_FLOATS = {"float16", "bfloat16", "float", "double"}
_SIGNED = {"int8", "int16", "int32", "int64"}
_UNSIGNED = {f"u{name}" for name in _SIGNED}
# The page explains these names. The first that fits is taken.
GROUPS = {
    "floats": _FLOATS,
    "integers": _SIGNED | _UNSIGNED,
    "signed": _SIGNED,
    "unsigned": _UNSIGNED,
    "complex": {"complex64", "complex128"},
    "float8": {"float8e4m3fn", "float8e4m3fnuz", "float8e5m2", "float8e5m2fnuz"},
    "float6": {"float6e2m3", "float6e3m2"},
    "4-bit": {"int4", "uint4", "float4e2m1"},
    "2-bit": {"int2", "uint2"},
}


def _spelled(types):
    if types == {UNTYPED}:
        return "yes"
    words = []
    for word, members in GROUPS.items():
        if members <= types:
            words.append(word)
            types = types - members
    return ", ".join([*words, *sorted(types)]) or "none"


def _compared(on_cuda, on_cpu):
    if on_cuda == on_cpu:
        return "the same"
    return f"all but {_spelled(on_cpu - on_cuda)}" if on_cuda else "none"


def _types(domain, name):
    """The cells that give an operator's types on the CPU and on CUDA."""
    nodes = working_nodes(domain, name)
    on_cpu, on_cuda = set(nodes), {type_name for type_name, node in nodes.items() if has_cuda_kernels(*node)}
    return f"{_spelled(on_cpu)} | {_compared(on_cuda, on_cpu)}"


def _label(domain, name):
    if (domain, name) in function_names():
        return name
    return f"{name}-{min((version.since for version in ops.registry.versions(domain, name)), default=1)}"


def tables():
    """A table for each domain, in which operators that support the same types share a row."""
    text = ""
    for domain, members in itertools.groupby(operators(), lambda each: each[0]):
        rows = collections.defaultdict(list)
        for member in members:
            rows[_types(*member)].append(_label(*member))
        text += f"\n### {domain or 'ai.onnx'}\n\n| Operators | Types on the CPU | On CUDA |\n|---|---|---|\n"
        text += "".join(f"| {', '.join(labels)} | {types} |\n" for types, labels in rows.items())
    return text
