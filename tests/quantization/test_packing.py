"""Pack and Unpack, against Python's unbounded integers, and the GGUF formats, against ONNX's reference."""

import numpy as np
import pytest
from onnx import TensorProto
from onnx.reference import ReferenceEvaluator

from gpurt import errors
from gpurt.ops.quantization.gguf import FORMATS
from tests.quantization.support import cuda_in_sweeps
from tests.support import CPU, assert_same, run, session, single_node


def packed(row, radix, size, dtype):
    width = (radix**size - 1).bit_length()
    stream = sum(int(code) * radix ** (i % size) << i // size * width for i, code in enumerate(row))
    words = -(-(-(-len(row) // size) * width) // (8 * dtype.itemsize))
    return np.frombuffer(stream.to_bytes(words * dtype.itemsize, "little"), dtype)


def check_both_ways(provider, spelling, dtype):
    radix, size = spelling.get("radix") or 2 ** spelling["bits"], spelling.get("group_size", 1)
    rng, attributes = np.random.default_rng(0), {"opset": 29, "axis": 0, **spelling}
    word = TensorProto.UINT8 if dtype == np.uint8 else TensorProto.UINT32
    pack = session(single_node("Pack", np.uint8([[0]]), output_type=word, **attributes)[0], provider)
    unpack = session(single_node("Unpack", np.zeros((1, 1), dtype), np.int64(0), **attributes)[0], provider)
    for count in (67, 13, 100, 1, 0):
        x = rng.integers(0, radix, (count, 3), np.uint8)
        x[:, 0] = radix - 1
        words = np.stack([packed(column, radix, size, dtype) for column in x.T], 1)
        assert_same(pack.run(None, {"x0": x}), [words])
        assert_same(unpack.run(None, {"x0": words, "x1": np.array(count)}), [x])


@pytest.mark.parametrize("dtype", [np.dtype(np.uint8), np.dtype(np.uint32)], ids=str)
@pytest.mark.parametrize(
    "spelling",
    [{"bits": bits} for bits in range(1, 9)]
    + [{"radix": radix, "group_size": size} for radix, size in ((3, 5), (5, 3), (2, 62), (3, 39), (256, 7))],
    ids=str,
)
def test_every_width(spelling, dtype):
    check_both_ways(CPU, spelling, dtype)


@cuda_in_sweeps
def test_the_widest_groups(provider):
    check_both_ways(provider, {"radix": 7, "group_size": 22}, np.dtype(np.uint32))


@pytest.mark.parametrize(
    ("count", "attributes", "message"),
    [
        (9, {"bits": 3}, "count does not fit"),
        (-1, {"bits": 3}, "count does not fit"),
        (8, {"bits": 9}, "bits must be"),
        (8, {"bits": 3, "radix": 3, "group_size": 5}, "either bits"),
        (8, {"radix": 3, "group_size": 2**40}, "fits in int64"),
    ],
)
def test_a_stream_that_does_not_fit_is_refused(count, attributes, message):
    with pytest.raises((errors.InvalidArgument, errors.InvalidGraph), match=message):
        run(*single_node("Unpack", np.zeros(3, np.uint8), np.int64(count), opset=29, **attributes), CPU)


def check_format(provider, name):
    """Any bytes are a block, and among these every field takes its special values."""
    form = FORMATS[name]
    x = np.random.default_rng(0).integers(0, 256, (32, form.bytes), np.uint8)
    x[:4] = np.uint8([[0], [1], [127], [255]])
    model, feeds = single_node(
        "DequantizePacked", x.ravel(), opset=29, format=name, shape=[16, 2 * form.elements]
    )
    with np.errstate(all="ignore"):
        assert_same(run(model, feeds, provider), ReferenceEvaluator(model).run(None, feeds), rtol=0, atol=0)


@pytest.mark.parametrize("name", FORMATS)
def test_every_gguf_format(name):
    check_format(CPU, name)


@cuda_in_sweeps
def test_gguf_blocks_that_are_not_weights(provider):
    check_format(provider, "gguf:q5_k")


@cuda_in_sweeps
def test_a_codebook_format_that_is_not_a_weight(provider):
    check_format(provider, "gguf:iq2_xxs")
