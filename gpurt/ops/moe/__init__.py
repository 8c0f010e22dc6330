"""onnxruntime's mixtures of experts, with plain and with quantized weights."""

import math
from functools import partial

from gpurt import dims, errors
from gpurt import prims as p
from gpurt.dtypes import FLOAT32
from gpurt.ops.moe import group_router  # noqa: F401
from gpurt.ops.moe.blocks import PREPACKED, to_block_layout, widen_three_bits
from gpurt.ops.moe.layers import MoeLayer, Projection
from gpurt.ops.moe.minifloats import MINIFLOAT_QUANT_TYPES, float4_experts, float8_experts
from gpurt.ops.quantization.affine import required
from gpurt.ops.registry import MICROSOFT, operator
from gpurt.prims import Tensor
from gpurt.prims.experts import expert_matmul, quantized_expert_matmul


@operator("MoE", domain=MICROSOFT)
def moe(
    x: Tensor,
    router_probs: Tensor,
    fc1_weights: Tensor,
    fc1_bias: Tensor | None = None,
    fc2_weights: Tensor | None = None,
    fc2_bias: Tensor | None = None,
    fc3_weights: Tensor | None = None,
    fc3_bias: Tensor | None = None,
    *,
    k: int = 1,
    normalize_routing_weights: int = 0,
    use_sparse_mixer: int = 0,
    activation_type: str = "relu",
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    swiglu_fusion: int = 0,
    swiglu_limit: float = math.inf,
    swiglu_limit_after_activation: int = 0,
) -> Tensor:
    if fc2_weights is None:
        raise errors.InvalidGraph("fc2_experts_weights is required")
    mixture = MoeLayer(
        k=k,
        normalize_routing_weights=normalize_routing_weights,
        use_sparse_mixer=use_sparse_mixer,
        activation_type=activation_type,
        activation_alpha=activation_alpha,
        activation_beta=activation_beta,
        swiglu_fusion=swiglu_fusion,
        swiglu_limit=swiglu_limit,
        swiglu_limit_after_activation=swiglu_limit_after_activation,
    )
    p.expect_rank("router_probs", router_probs, 2)

    def projection(name: str, weights: Tensor, bias: Tensor | None) -> Projection:
        def project(rows: Tensor, choices: Tensor) -> Tensor:
            experts, columns, in_features = _checked_expert_shape(name, weights, router_probs)
            # Early exporters swapped the last two sizes, though not the elements.
            shape = weights.shape if in_features == rows.shape[2] else (experts, in_features, columns)
            return expert_matmul(rows, choices, p.reshape(weights, shape), bias)

        return project

    fc1, fc2 = projection("fc1", fc1_weights, fc1_bias), projection("fc2", fc2_weights, fc2_bias)
    fc3 = None if fc3_weights is None else projection("fc3", fc3_weights, fc3_bias)
    return mixture.apply(x, router_probs, None, fc1, fc2, fc3)


@operator("QMoE", domain=MICROSOFT)
def quantized_moe(
    x: Tensor,
    router_probs: Tensor,
    fc1_weights: Tensor,
    fc1_scales: Tensor | None = None,
    fc1_bias: Tensor | None = None,
    fc2_weights: Tensor | None = None,
    fc2_scales: Tensor | None = None,
    fc2_bias: Tensor | None = None,
    fc3_weights: Tensor | None = None,
    fc3_scales: Tensor | None = None,
    fc3_bias: Tensor | None = None,
    fc1_zeros: Tensor | None = None,
    fc2_zeros: Tensor | None = None,
    fc3_zeros: Tensor | None = None,
    router_weights: Tensor | None = None,
    fc1_global_scale: Tensor | None = None,
    fc2_global_scale: Tensor | None = None,
    fc1_act_scale: Tensor | None = None,
    fc2_act_scale: Tensor | None = None,
    fc1_act_block_scale: Tensor | None = None,
    fc2_act_block_scale: Tensor | None = None,
    *,
    quant_type: str = "int",
    expert_weight_bits: int = 4,
    fc1_expert_weight_bits: int = 0,
    fc2_expert_weight_bits: int = 0,
    fc3_expert_weight_bits: int = 0,
    block_size: int = 0,
    weights_prepacked: int = -1,
    accuracy_level: int = 0,  # allows less precision, and never demands it
    k: int = 1,
    normalize_routing_weights: int = 0,
    use_sparse_mixer: int = 0,
    activation_type: str = "relu",
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    swiglu_fusion: int = 0,
    swiglu_limit: float = math.inf,
    swiglu_limit_after_activation: int = 0,
) -> Tensor:
    """MoE with quantized weights.

    Activations keep their type, as in onnxruntime before Blackwell, so the last four inputs are ignored.
    """
    if quant_type not in ("int", *MINIFLOAT_QUANT_TYPES):
        raise errors.NotImplemented(
            f"quant_type must be int, fp8, fp4, nvfp4 or wfp4afp8, not {quant_type!r}"
        )
    if quant_type == "int" and weights_prepacked == 1:
        raise errors.NotImplemented(PREPACKED)
    mixture = MoeLayer(
        k=k,
        normalize_routing_weights=normalize_routing_weights,
        use_sparse_mixer=use_sparse_mixer,
        activation_type=activation_type,
        activation_alpha=activation_alpha,
        activation_beta=activation_beta,
        swiglu_fusion=swiglu_fusion,
        swiglu_limit=swiglu_limit,
        swiglu_limit_after_activation=swiglu_limit_after_activation,
    )
    p.expect_rank("router_probs", router_probs, 2)

    def projection(
        name: str,
        packed: Tensor | None,
        scales: Tensor | None,
        zeros: Tensor | None,
        bias: Tensor | None,
        bits: int,
        global_scales: Tensor | None = None,
    ) -> Projection:
        if quant_type != "int":
            p.expect(zeros is None, f"{quant_type} weights take no zero points")
            packed = required(f"{name}_experts_weights", packed)
            _checked_expert_shape(name, packed, router_probs)
            if quant_type == "fp8":
                experts = float8_experts(name, packed, scales, global_scales, block_size)
            else:
                is_row_major = quant_type == "nvfp4" and weights_prepacked == 1
                experts = float4_experts(
                    name, packed, scales, global_scales, quant_type, is_row_major=is_row_major
                )
            return partial(experts.expert_matmul, bias=bias)
        if packed is None or scales is None:
            raise errors.InvalidGraph(f"{name} needs weights and scales")
        bits = bits or expert_weight_bits
        p.expect(bits in (2, 3, 4, 8), f"{name} has weights of {bits} bits, but they must have 2, 3, 4 or 8")
        if bits == 3:
            (packed, zeros), bits = widen_three_bits(name, packed, scales, zeros), 4

        def project(rows: Tensor, choices: Tensor) -> Tensor:
            _checked_expert_shape(name, packed, router_probs)
            blocks, block_scales, block_zeros = to_block_layout(
                name, packed, scales, zeros, rows.shape[2], bits, block_size
            )
            dtype = rows.dtype if scales.dtype == rows.dtype else FLOAT32
            shift = None if bias is None else p.cast(bias, dtype)
            return quantized_expert_matmul(
                p.cast(rows, dtype),
                choices,
                blocks,
                p.cast(block_scales, dtype),
                block_zeros,
                shift,
                bits=bits,
            )

        return project

    fc1 = projection(
        "fc1", fc1_weights, fc1_scales, fc1_zeros, fc1_bias, fc1_expert_weight_bits, fc1_global_scale
    )
    fc2 = projection(
        "fc2", fc2_weights, fc2_scales, fc2_zeros, fc2_bias, fc2_expert_weight_bits, fc2_global_scale
    )
    fc3 = None
    if fc3_weights is not None:
        fc3 = projection("fc3", fc3_weights, fc3_scales, fc3_zeros, fc3_bias, fc3_expert_weight_bits)
    return mixture.apply(x, router_probs, router_weights, fc1, fc2, fc3)


def _checked_expert_shape(name: str, weights: Tensor, logits: Tensor) -> dims.Shape:
    fits = weights.rank == 3 and weights.shape[0] == logits.shape[1]
    experts = dims.traced_value(logits.shape[1])
    p.expect(
        fits,
        f"the weights of {name} are {dims.show(weights.shape)}, not a matrix for each of {experts} experts",
    )
    return weights.shape
