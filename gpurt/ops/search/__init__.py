"""onnxruntime's text generation operators, which run a whole search in one node, and their companions."""

from gpurt.ops.search import alignment, masked_attention, operators  # noqa: F401
