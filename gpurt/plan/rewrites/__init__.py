"""Pattern rewrites, which find fused primitives in the decomposed forms that exporters write.

Rules look at primitives, where shape arithmetic has vanished and every opset reads alike. A rule changes no
result beyond rounding, and computes in no narrower type than the graph does.
"""

from gpurt import prims as p
from gpurt.plan.rewrites import (
    affine_indices,
    attention,
    biases,
    deformable_attention,
    gelu,
    norms,
    padding,
    repeated_batch,
    rotary,
    slice_assignment,
    views,
)
from gpurt.plan.rewrites.graph import Rules
from gpurt.prims.attention.dense import DENSE_ATTENTION
from gpurt.prims.convolutions import CONVOLVE
from gpurt.prims.scatter import SCATTER

RULES: Rules = {
    p.PERMUTE: [views.compose_permutations],
    p.RESHAPE: [views.compose_reshapes, views.simplify_merged_transpose, views.unflatten_matmul],
    p.CONCAT: [views.join_adjacent_slices],
    p.SLICE: [padding.fold_trimming, views.slice_one_part],
    CONVOLVE: [padding.fold_padding],
    p.GATHER: [affine_indices.gather_as_view],
    p.REDUCE: [deformable_attention.fuse_deformable_attention],
    SCATTER: [slice_assignment.scatter_as_concat],
    p.MATMUL: [attention.fuse_attention],
    DENSE_ATTENTION: [biases.simplify_mask, biases.share_masks, repeated_batch.share_repeated_kv],
    p.CAST: [norms.fold_into_norm],
    "add": [norms.fold_into_norm, rotary.fuse_rotary],
    "multiply": [norms.fold_into_norm, norms.fuse_norm, gelu.fuse_gelu],
    "divide": [norms.fuse_norm, gelu.fuse_gelu],
}
