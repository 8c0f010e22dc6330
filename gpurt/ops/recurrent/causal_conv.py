"""The two CausalConvWithState operators. onnxruntime's has more layouts, and states for speculation."""

from gpurt import dims, dtypes, errors
from gpurt import prims as p
from gpurt.dims import Dim
from gpurt.ops.registry import MICROSOFT, operator
from gpurt.prims import Tensor
from gpurt.prims.causal_conv import causal_conv

MAX_STATE_WINDOW = 8  # as in onnxruntime


def history_length(weight: Tensor, dilation: int) -> Dim:
    """Returns how many earlier samples the convolution reads."""
    p.expect_rank("the weight", weight, 3)
    p.expect(weight.shape[2] > 0 and dilation > 0, "the kernel's size and the dilation must be positive")
    return (weight.shape[2] - 1) * dilation


def check_conv_operands(
    x: Tensor, weight: Tensor, bias: Tensor | None, state: Tensor, activation: str
) -> Tensor:
    """Checks the operands for a channels-last input, and returns the weight as [taps, channels]."""
    p.expect(activation in ("none", "silu", "swish"), f"activation must be none or silu, not {activation!r}")
    p.expect_type("the input", x, dtypes.FLOAT32, dtypes.HALVES)
    p.common_type(each for each in (x, weight, bias, state) if each is not None)
    channels, taps = x.shape[-1], weight.shape[2]
    p.expect_shape("the weight", weight, (channels, 1, taps))
    if bias is not None:
        p.expect_shape("the bias", bias, (channels,))
    return p.swap_axes(p.reshape(weight, (channels, taps)))


def _convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    state: Tensor,
    activation: str,
    dilation: int,
    *,
    transposed: bool,
) -> tuple[Tensor, ...]:
    """Checks the operands, and returns the output [batch, length, channels] and the next state."""
    weight = check_conv_operands(x, weight, bias, state, activation)
    return causal_conv(
        x, weight, bias, state, dilation=dilation, silu=activation != "none", transposed=transposed
    )


def state_or_zeros(state: Tensor | None, shape: dims.Shape, dtype: dtypes.DType, window: int = 0) -> Tensor:
    """Returns the past state, or zeros. With a `window`, it is the last of that many along the first axis."""
    p.expect(0 <= window <= MAX_STATE_WINDOW, f"state_window must be from 0 to {MAX_STATE_WINDOW}")
    if state is None:
        return p.full(shape, 0, dtype)
    p.expect_shape("the past state", state, (window, *shape) if window else shape)
    return p.reshape(p.narrow(state, 0, window - 1, 1), shape) if window else state


@operator("CausalConvWithState", since=27)
def causal_conv_with_state(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    past_state: Tensor | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
) -> tuple[Tensor, Tensor]:
    p.expect_rank("the input", x, 3)
    state = state_or_zeros(past_state, (*x.shape[:2], history_length(weight, dilation)), x.dtype)
    y, present = _convolve(p.swap_axes(x), weight, bias, state, activation, dilation, transposed=True)
    return p.swap_axes(y), present


@operator("CausalConvWithState", domain=MICROSOFT)
def microsoft_causal_conv_with_state(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    past_state: Tensor | None = None,
    *,
    activation: str = "none",
    channels_last: int = 0,
    dilation: int = 1,
    input_channel_offset: int = 0,
    input_channels: int = 0,
    ndim: int = 1,
    state_channels_last: int = -1,
    state_length: int = 0,
    state_update_capacity: int = 0,
    state_window: int = 0,
) -> tuple[Tensor, Tensor]:
    if ndim != 1:
        raise errors.NotImplemented(f"ndim is {ndim}, and only 1 is implemented")
    if input_channel_offset or input_channels or state_update_capacity:
        raise errors.NotImplemented(
            "input_channels, its offset and state_update_capacity are not implemented"
        )
    p.expect(x.rank == 3 or (channels_last and x.rank > 3), f"the input has shape {dims.show(x.shape)}")
    rows = x if channels_last else p.swap_axes(x)
    batch, length, *channel_axes = rows.shape
    channels, reach = dims.product(channel_axes), history_length(weight, dilation)
    held = state_length or reach
    p.expect(held >= reach, f"state_length must be at least {reach}")
    transposed = not (channels_last if state_channels_last == -1 else state_channels_last)
    shape = (batch, channels, held) if transposed else (batch, held, *channel_axes)
    state = state_or_zeros(past_state, shape, x.dtype, state_window)

    samples = p.reshape(rows, (batch, length, channels))
    state = state if transposed else p.reshape(state, (batch, held, channels))
    y, present = _convolve(samples, weight, bias, state, activation, dilation, transposed=transposed)
    y = p.reshape(y, x.shape) if channels_last else p.swap_axes(y)
    if not state_window:
        return y, p.reshape(present, shape)
    states = _last_states(p.swap_axes(state) if transposed else state, samples, state_window)
    return y, p.reshape(p.swap_axes(states) if transposed else states, (state_window, *shape))


def _last_states(state: Tensor, x: Tensor, window: int) -> Tensor:
    """Returns the states after the last `window` positions, zero-padded: [window, batch, held, channels]."""
    samples, length, held = p.concat([state, x], 1), x.shape[1], state.shape[1]
    slots = [
        p.narrow(samples, 1, length - age, held) if age < length else p.full(state.shape, 0, x.dtype)
        for age in reversed(range(window))
    ]
    return p.concat([p.unsqueeze(slot, 0) for slot in slots], 0)
