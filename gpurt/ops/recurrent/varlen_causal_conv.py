"""VarlenCausalConvWithState: the causal depthwise convolution of hybrid decoders, on a packed batch."""

from gpurt import dims, errors
from gpurt import prims as p
from gpurt.ops.activations import swish
from gpurt.ops.recurrent.causal_conv import check_conv_operands, history_length
from gpurt.ops.registry import MICROSOFT, operator
from gpurt.ops.varlen import VarlenBatch
from gpurt.prims import Tensor


@operator("VarlenCausalConvWithState", domain=MICROSOFT)
def varlen_causal_conv_with_state(
    x: Tensor,
    weight: Tensor,
    cumulative_sequence_length: Tensor,
    bias: Tensor | None = None,
    initial_state: Tensor | None = None,
    capture_count: Tensor | None = None,
    kernel_delta: Tensor | None = None,
    previous_mask: Tensor | None = None,
    *,
    activation: str = "none",
    delta_offset: int = 0,
    dilation: int = 1,
    group_size: int = 1,
    state_update_capacity: int = 0,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the output [tokens, channels], the next state, and the tokens captured for speculation."""
    if initial_state is None:
        raise errors.InvalidGraph("initial_state is required")
    p.expect_rank("the input", x, 2)
    (tokens, channels), held = x.shape, history_length(weight, dilation)
    batch = VarlenBatch(cumulative_sequence_length, tokens)
    p.expect_shape("initial_state", initial_state, (batch.size, channels, held))
    taps = check_conv_operands(x, weight, bias, initial_state, activation)
    history = p.swap_axes(initial_state)
    windows = batch.token_windows(x, history, dilation)

    if kernel_delta is None or previous_mask is None:
        p.expect(kernel_delta is previous_mask, "give both kernel_delta and previous_mask, or neither")
        y = p.select(p.reduce("sum", p.widen(windows) * p.widen(taps), [1]), 1, 0)
        y = y if bias is None else y + p.widen(bias)
        y = p.cast(y if activation == "none" else swish(y), x.dtype)
    else:
        is_plain = taps.shape[0] == 2 and dilation == 1 and activation == "none" and bias is None
        p.expect(is_plain, "kernel_delta needs two taps, and no dilation, activation or bias")
        y = _convolve_with_deltas(windows, taps, kernel_delta, previous_mask, group_size, delta_offset)

    positions = batch.captured_positions(capture_count, state_update_capacity)
    captured = p.gather(x, p.unsqueeze(batch.starts, 1) + p.maximum(positions, 0))
    final_state = p.swap_axes(batch.final_history(x, history))
    return y, final_state, p.where(p.unsqueeze(positions, 2) < 0, 0, captured)


def _convolve_with_deltas(
    windows: Tensor, taps: Tensor, deltas: Tensor, previous_mask: Tensor, group_size: int, offset: int
) -> Tensor:
    """Applies two taps that each token adjusts for each group of channels. The schema rounds every step."""
    tokens, _, channels = windows.shape
    dtype = p.common_type([windows, deltas, previous_mask])
    p.expect(
        group_size > 0 and channels % group_size == 0, f"groups of {group_size} do not divide the channels"
    )
    p.expect_rank("kernel_delta", deltas, 3)
    p.expect_shape("kernel_delta", deltas, (tokens, deltas.shape[1], channels // group_size))
    p.expect(
        0 <= offset < deltas.shape[1] - 1,
        f"delta_offset {offset} does not fit a kernel_delta of shape {dims.show(deltas.shape)}",
    )
    p.expect_shape("previous_mask", previous_mask, (tokens, 1))
    grouped = channels // group_size, group_size

    def rounded(op: str, a: Tensor, b: Tensor) -> Tensor:
        return p.round_to(p.elementwise(op, p.widen(a), p.widen(b)), dtype)

    def term(tap: int, delta_index: int) -> Tensor:
        delta = p.unsqueeze(p.select(deltas, 1, delta_index), 2)
        coefficients = rounded("add", p.reshape(p.select(taps, 0, tap), grouped), delta)
        return rounded("multiply", p.select(windows, 1, tap), p.reshape(coefficients, (tokens, channels)))

    return rounded("add", term(1, offset), rounded("multiply", term(0, offset + 1), previous_mask))
