"""onnxruntime's LSTM with 8-bit weights. The input is quantized as a whole, and the state at each step."""

from collections.abc import Sequence

from gpurt import prims as p
from gpurt.dims import Dim
from gpurt.dtypes import FLOAT32
from gpurt.ops.quantization.affine import required
from gpurt.ops.quantization.linear import dynamic_quantize_matmul
from gpurt.ops.recurrent.directions import RecurrentLayer, of_direction, summed_biases
from gpurt.ops.registry import MICROSOFT, operator
from gpurt.prims import Tensor
from gpurt.prims.recurrent.decomposition import RnnDirection


def _check_weights(name: str, weights: Sequence[Tensor], directions: int, k: Dim, hidden: Dim) -> None:
    values, scale, zero = weights
    p.expect_shape(name, values, (directions, k, 4 * hidden))
    for what, parameter in (("scale", scale), ("zero point", zero)):
        p.expect_shape(f"the {what} of {name}", parameter, (directions,), (directions, 4 * hidden))


@operator("DynamicQuantizeLSTM", domain=MICROSOFT)
def dynamic_quantize_lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    sequence_lens: Tensor | None = None,
    initial_h: Tensor | None = None,
    initial_c: Tensor | None = None,
    peepholes: Tensor | None = None,
    w_scale: Tensor | None = None,
    w_zero: Tensor | None = None,
    r_scale: Tensor | None = None,
    r_zero: Tensor | None = None,
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
    used_outputs: Sequence[bool],
) -> tuple[Tensor, ...]:
    attributes = direction, 0, activations, activation_alpha, activation_beta, clip
    layer = RecurrentLayer("lstm", *attributes, input_forget=input_forget)
    of_input = [w, required("W_scale", w_scale), required("W_zero_point", w_zero)]
    of_state = [r, required("R_scale", r_scale), required("R_zero_point", r_zero)]
    p.expect_rank("X", x, 3)
    p.expect_rank("R", r, 3)
    hidden = r.shape[1] if hidden_size is None else hidden_size
    _check_weights("W", of_input, layer.count, x.shape[2], hidden)
    _check_weights("R", of_state, layer.count, hidden, hidden)
    for name, vectors, count in (("B", b, 8), ("P", peepholes, 3)):
        if vectors is not None:
            p.expect_shape(name, vectors, (layer.count, count * hidden))

    passes, bias = [], None if b is None else summed_biases(b)
    for index, cell in enumerate(layer.cells()):
        values, scale, zero = (p.select(each, 0, index) for each in of_input)
        passes.append(
            RnnDirection.of_cell(
                cell,
                dynamic_quantize_matmul(x, values, scale, zero, of_direction(bias, index)),
                dynamic_quantize_matmul,
                [[p.select(each, 0, index) for each in of_state]],
                of_direction(peepholes, index),
            )
        )
    return layer.run_step_by_step(
        passes, hidden, [initial_h, initial_c], sequence_lens, FLOAT32, used_outputs
    )
