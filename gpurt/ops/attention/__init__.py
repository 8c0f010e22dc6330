"""Softmax attention in each of its forms, and rotary embeddings."""

from gpurt.ops.attention import dense, group_query, multi_head, paged, rotary, sparse  # noqa: F401
