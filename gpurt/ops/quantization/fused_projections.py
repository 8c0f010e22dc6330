"""MatMulNBitsQkv and MatMulNBitsMlp: an RMS norm and the quantized projections that read it.

They are traced as their parts, which gpurt's own passes fuse into one GEMV.
"""

from functools import partial

from gpurt import prims as p
from gpurt.ops.activations import swish
from gpurt.ops.norms import simplified_layer_normalization, skip_simplified_layer_normalization
from gpurt.ops.quantization.affine import required
from gpurt.ops.quantization.blocks import matmul_n_bits
from gpurt.ops.registry import MICROSOFT, operator
from gpurt.prims import Tensor


@operator("MatMulNBitsQkv", domain=MICROSOFT)
def matmul_n_bits_qkv(
    a: Tensor,
    skip: Tensor | None = None,
    norm_scale: Tensor | None = None,
    q_b: Tensor | None = None,
    q_scales: Tensor | None = None,
    q_bias: Tensor | None = None,
    k_b: Tensor | None = None,
    k_scales: Tensor | None = None,
    k_bias: Tensor | None = None,
    v_b: Tensor | None = None,
    v_scales: Tensor | None = None,
    v_bias: Tensor | None = None,
    *,
    K: int,
    Nq: int,
    Nkv: int,
    block_size: int,
    bits: int = 4,
    epsilon: float = 1e-6,
    accuracy_level: int = 0,  # only permits lower precision
) -> tuple[Tensor, ...]:
    x, *residual = _normalize_input(a, skip, required("norm_scale", norm_scale), epsilon)
    project = partial(_project, x, K=K, block_size=block_size, bits=bits)
    return (
        project("q", q_b, q_scales, q_bias, N=Nq),
        project("k", k_b, k_scales, k_bias, N=Nkv),
        project("v", v_b, v_scales, v_bias, N=Nkv),
        *residual,
    )


@operator("MatMulNBitsMlp", domain=MICROSOFT)
def matmul_n_bits_mlp(
    a: Tensor,
    skip: Tensor | None = None,
    norm_scale: Tensor | None = None,
    gate_b: Tensor | None = None,
    gate_scales: Tensor | None = None,
    gate_bias: Tensor | None = None,
    up_b: Tensor | None = None,
    up_scales: Tensor | None = None,
    up_bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    activation: str,
    block_size: int,
    bits: int = 4,
    epsilon: float = 1e-5,
    accuracy_level: int = 0,  # only permits lower precision
) -> tuple[Tensor, ...]:
    p.expect_one_of("activation", activation, ("silu",))
    x, *residual = _normalize_input(a, skip, norm_scale, epsilon)
    project = partial(_project, x, K=K, N=N, block_size=block_size, bits=bits)
    gate, up = project("gate", gate_b, gate_scales, gate_bias), project("up", up_b, up_scales, up_bias)
    return swish(gate) * up, *residual


def _normalize_input(a: Tensor, skip: Tensor | None, scale: Tensor | None, epsilon: float) -> list[Tensor]:
    """Returns the input of the projections and then, with `skip`, the residual sum."""
    if skip is not None:
        y, _, _, total = skip_simplified_layer_normalization(
            a, skip, required("with skip, norm_scale", scale), epsilon=epsilon
        )
        return [y, total]
    if scale is None:
        return [a]
    p.common_type([a, scale])
    p.expect_shape("norm_scale", scale, a.shape[-1:])
    return [simplified_layer_normalization(a, scale, epsilon=epsilon)[0]]


def _project(
    x: Tensor, name: str, packed: Tensor | None, scales: Tensor | None, bias: Tensor | None, **sizes: int
) -> Tensor:
    packed, scales = required(f"{name}_B", packed), required(f"{name}_scales", scales)
    return matmul_n_bits(x, packed, scales, None, None, bias, **sizes)
