"""The host's side of `kernels/recurrent/layer.cuh`: the constants and the argument that every variant has."""

from gpurt import dims
from gpurt.backends.cuda.builder import StepBuilder
from gpurt.backends.cuda.kernel import CudaKernel
from gpurt.backends.cuda.ops.rnn.problem import inputs_of
from gpurt.backends.cuda.steps import Argument, Pointer, read_early, reads, writes
from gpurt.prims import Node, Tensor
from gpurt.prims.recurrent import RecurrentCell

WIDTH = 4  # elements of K that a thread multiplies at a time on CUDA cores
_MOST_ACTIVATIONS = 3


def layer_kernel(node: Node, name: str, /, **constants: int) -> CudaKernel:
    """Returns the kernel `rnn_<name>` of `recurrent/<name>.cu`, specialised for the node's layer."""
    x, reversals = inputs_of(node), node.attributes["reversals"]
    cell: RecurrentCell = node.attributes["cell"]
    hidden = int(x.weights.shape[2])
    functions = ", ".join(f"Activation::{each.name}" for each in cell.activations)
    return CudaKernel.of(
        f"recurrent/{name}.cu",
        f"rnn_{name}",
        f'#include "recurrent/activations.cuh"\nconstexpr Activation ACTIVATIONS[] = {{{functions}}};',
        T=node.attributes["dtype"],
        Weight=x.weights.dtype,
        HIDDEN=hidden,
        DIRECTIONS=len(reversals),
        REVERSED=sum(is_reversed << index for index, is_reversed in enumerate(reversals)),
        GATES=cell.gates,
        PHASES=len(cell.phases),
        CELL_WEIGHTS=0 if x.cell_weights is None else int(x.cell_weights.shape[1]) // hidden,
        CLIPS=cell.clip is not None,
        INPUT_FORGET=cell.input_forget,
        **constants,
    )


def layer_argument(
    builder: StepBuilder, node: Node, *, reads_inputs_early: bool = False, has_dense_h: bool = False
) -> Argument:
    """Returns the `Layer` struct. The caller has allocated the node's results.

    Weights are always read before the wait for the previous kernel, and the projected input and the lengths
    if `reads_inputs_early`. The initial hidden state is strided unless `has_dense_h`.
    """
    x = inputs_of(node)
    cell: RecurrentCell = node.attributes["cell"]

    def dense(tensor: Tensor | None) -> Pointer | None:
        return None if tensor is None else reads(builder.dense(tensor))

    def state(tensor: Tensor | None, *, is_dense: bool = False) -> Argument:
        if tensor is None:
            return None, 0, 0, 0
        view = builder.dense(tensor) if is_dense else builder.view(tensor)
        return reads(view), *view.strides

    projected = builder.view(x.projected)
    if not (dims.same(projected.strides[3], 1) or dims.same(projected.shape[3], 1)):
        projected = builder.dense(x.projected)
    inputs = reads(projected), dense(x.lengths)
    rows, lengths = map(read_early, inputs) if reads_inputs_early else inputs
    output, final_h, *final_c = (writes(builder.view(each)) for each in node.outputs)

    parameters = [0.0] * (2 * _MOST_ACTIVATIONS)
    for index, activation in enumerate(cell.activations):
        parameters[2 * index : 2 * index + len(activation.parameters)] = activation.parameters
    return (
        (rows, *projected.strides[:3]),
        *(read_early(dense(x.weights)), read_early(dense(x.cell_weights)), lengths),
        *(state(x.initial_h, is_dense=has_dense_h), state(x.initial_c)),
        *(output if node.attributes["keeps_output"] else None, final_h, *(final_c or [None])),
        *projected.shape[:2],
        tuple(map(projected.dtype.type, (*parameters, cell.clip or 0))),
    )
