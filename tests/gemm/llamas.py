"""Decoders of full size that take no memory, and what their runs are lowered to."""

import io
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from gpurt import OrtValue
from gpurt.backends.cuda import lowering as cuda_lowering
from gpurt.llm.writer import graph
from gpurt.llm.writer.onnx_file import OnnxFile
from gpurt.llm.writer.precision import BLOCK_SIZE, Int4Matrix, Precision
from tests.builds import Lowered, target_of


class _Zeros:
    """Pages that are never touched, in the order that the graph stores them."""

    def __init__(self, architecture):
        self._is_tied = architecture.tied_embeddings

    def dense(self, name, shape):
        return np.zeros(shape, np.float16, "C" if name == graph.EMBEDDING and not self._is_tied else "F")

    def quantized(self, name, shape, dtype):
        blocks = (shape[0], shape[1] // BLOCK_SIZE)
        return Int4Matrix(np.zeros((*blocks, BLOCK_SIZE // 2), np.uint8), np.zeros(blocks, dtype))


def _joined_zeros(pieces, axis):
    shape = list(pieces[0].shape)
    shape[axis] = sum(piece.shape[axis] for piece in pieces)
    return np.zeros(shape, pieces[0].dtype)


def write_hollow_model(folder, architecture, precision):
    """Its weights are one hole in a sparse file."""

    def hollow(data):
        def skip(buffer):
            data.truncate(data.seek(memoryview(buffer).nbytes, io.SEEK_CUR))

        return OnnxFile(SimpleNamespace(write=skip, tell=data.tell))

    with mock.patch.multiple(graph, OnnxFile=hollow, _concatenate=_joined_zeros):
        return graph.write_model(
            folder, architecture, Precision.named(precision, "cuda"), _Zeros(architecture)
        )


def bind_cache(session, architecture, batch, capacity):
    """A binding with one buffer as past and present and the logits on the host, and the cache's bytes."""
    binding, shape = session.io_binding(), (batch, architecture.kv_heads, capacity, architecture.head_size)
    binding.bind_output("logits")
    for past in session.get_inputs()[2:]:
        buffer = OrtValue.ortvalue_from_shape_and_type(shape, np.float16, "cuda")
        binding.bind_ortvalue_input(past.name, buffer)
        binding.bind_ortvalue_output(past.name.replace("past_key_values", "present"), buffer)
    return binding, 2 * architecture.layers * 2 * int(np.prod(shape))


def bind_tokens(binding, batch, tokens, total):
    """For a run that adds `tokens` to reach `total`."""
    binding.bind_cpu_input("input_ids", np.zeros((batch, tokens), np.int64))
    binding.bind_cpu_input("attention_mask", np.ones((batch, total), np.int64))


def lowered(session, binding, batch, tokens, total, architecture=90):
    """The lowering of such a run for some GPU, which stops before any weight is uploaded."""
    lower = cuda_lowering.lower

    def stop(plan, _):
        raise Lowered(lower(plan, target_of(architecture)))

    bind_tokens(binding, batch, tokens, total)
    with mock.patch.object(cuda_lowering, "lower", stop), pytest.raises(Lowered) as raised:
        session.run_with_iobinding(binding)
    return raised.value.args[0]
