"""Valid nodes of onnxruntime's own operators, for which ONNX has no cases."""

import numpy as np

from tests.ops.table.examples import EXAMPLES
from tests.support import MICROSOFT, make_model, single_node


def contrib_cases():
    """A model and its feeds, by operator."""
    rng = np.random.default_rng(0)

    def x(*shape):
        return rng.standard_normal(shape, np.float32)

    def codes(*shape):
        return rng.integers(0, 256, shape, np.uint8)

    i32, one, zero = np.int32, np.float32(0.5), np.uint8(3)
    q, cache, ids = x(2, 3, 32), x(2, 1, 8, 16), i32([[0, 1, 2], [2, 1, 0]])
    grouped = (
        x(1, 3, 32),
        x(1, 3, 16),
        x(1, 3, 16),
        cache[:1],
        cache[1:],
        i32([4]),
        i32(5),
        x(8, 8),
        x(8, 8),
    )
    nodes = {
        "Attention": ((q, x(32, 48), x(48), i32([3, 2])), 1, {"num_heads": 2, "unidirectional": 1}),
        "BiasSplitGelu": ((q, x(32)), 1, {}),
        "CausalConvWithState": (
            (x(2, 4, 5), x(4, 1, 3), x(4), x(2, 4, 2)),
            2,
            {"activation": "silu", "ndim": 1},
        ),
        "EmbedLayerNormalization": ((ids, ids, x(5, 8), x(4, 8), x(3, 8), x(8), x(8), ids, ids), 2, {}),
        "FusedConv": (
            (x(1, 2, 5, 5), x(4, 2, 3, 3), x(4)),
            1,
            {"activation": "Clip", "activation_params": [0.0, 1.0]},
        ),
        "FusedMatMul": ((q, x(2, 5, 32)), 1, {"transA": 0, "transB": 1, "transBatchA": 0, "alpha": 0.5}),
        "GatherBlockQuantized": (
            (codes(5, 16), ids, x(5, 2)),
            1,
            {"bits": 4, "block_size": 16, "gather_axis": 0, "quantize_axis": 1},
        ),
        "GroupNorm": ((x(1, 3, 3, 8), x(8), x(8)), 1, {"groups": 2, "activation": 1, "channels_last": 1}),
        "GroupQueryAttention": (
            grouped,
            3,
            {"num_heads": 2, "kv_num_heads": 1, "do_rotary": 1, "local_window_size": 4},
        ),
        "LinearAttention": (
            (q, q, q, x(2, 2, 16, 16), -abs(x(2, 3, 2)), x(2, 3, 2)),
            2,
            {"q_num_heads": 2, "kv_num_heads": 2, "update_rule": "gated_delta"},
        ),
        "MatMulNBits": (
            (q, codes(8, 2, 8), x(8, 2), codes(8, 1), i32(np.arange(32) // 16)),
            1,
            {"K": 32, "N": 8, "bits": 4, "block_size": 16},
        ),
        "MoE": (
            (x(3, 8), x(3, 4), x(4, 16, 8), x(4, 16), x(4, 8, 16), x(4, 8)),
            1,
            {"k": 2, "activation_type": "relu"},
        ),
        "MultiHeadAttention": ((q, q, q, x(96), i32([3, 2]), x(1, 2, 3, 3)), 3, {"num_heads": 2}),
        "QLinearAdd": ((codes(2, 3), one, zero, codes(3), one, zero, one, zero), 1, {}),
        "RotaryEmbedding": (
            (q, ids.astype(np.int64), x(8, 8), x(8, 8)),
            1,
            {"num_heads": 2, "rotary_embedding_dim": 16},
        ),
        "SkipLayerNormalization": ((q, q, x(32), x(32), x(32)), 1, {"epsilon": 1e-5}),
    }
    richer = {
        op: single_node(op, *inputs, outputs=outputs, domain=MICROSOFT, **attributes)
        for op, (inputs, outputs, attributes) in nodes.items()
    }
    return {f"{MICROSOFT}.{op}": case for op, case in (_smallest_cases() | richer).items()}


def _smallest_cases():
    """The nodes that the table of operators is probed with. Those with subgraphs need tests of their own."""
    firsts = {op: examples[0] for (domain, op), examples in EXAMPLES.items() if domain == MICROSOFT}
    return {
        op: (make_model([node], feeds, node.output), feeds)
        for op, (node, _, feeds) in firsts.items()
        if not any(each.HasField("g") for each in node.attribute)
    }
