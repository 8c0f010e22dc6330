"""The older `com.microsoft` layers and linear algebra, against onnxruntime."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import gpurt
from tests.ops.single_nodes import assert_runs_match, normal, swept
from tests.support import CPU, MICROSOFT, oracle_session, run, session, single_node

rng = np.random.default_rng(0)


def f(*shape, dtype=np.float32):
    return normal(rng, *shape, dtype=dtype)


def check(provider, op_type, runs, **options):
    assert_runs_match(provider, op_type, runs, domain=MICROSOFT, **{"atol": 1e-5} | options)


def oracle(op_type, *inputs, **attributes):
    model, feeds = single_node(op_type, *inputs, domain=MICROSOFT, **attributes)
    return oracle_session(model).run(None, feeds)[0]


def attn_lstm_inputs(steps, directions=1, *, is_full=False):
    """Inputs for 2 sequences of 3 features, a hidden size of 4, and a memory of 5 steps of 6."""
    n, attended = directions, 7 if is_full else 6
    x, w, r = f(steps, 2, 3), f(n, 16, 3 + attended) / 2, f(n, 16, 4) / 2
    attention = f(n, 4, 8), f(n, 6, 8), f(n, 8), f(2, 5, 6)
    if not is_full:
        return x, w, r, *[None] * 5, *attention
    lstm = f(n, 32), np.int32([steps, 2]), f(n, 2, 4), f(n, 2, 4), f(n, 12)
    return x, w, r, *lstm, *attention, np.int32([2, 5]), f(n, 10, 7) / 2


@swept
@pytest.mark.parametrize(
    ("steps", "is_full", "attributes"),
    [
        (3, False, {}),
        (3, True, {"direction": "bidirectional"}),
        (18, True, {"direction": "reverse", "input_forget": 1, "clip": 1.5}),
    ],
)
def test_attn_lstm(provider, steps, is_full, attributes):
    directions = 2 if attributes.get("direction") == "bidirectional" else 1
    runs = [attn_lstm_inputs(steps, directions, is_full=is_full)]
    check(provider, "AttnLSTM", runs, outputs=3, hidden_size=4, constant=[1, 2, 8, 9, 10, 13], **attributes)


@swept
@pytest.mark.parametrize("mode", ["bilinear", "nearest"])
def test_crop_and_resize(provider, mode):
    boxes = [
        [0, 0, 1, 1],
        [0.1, 0.2, 0.7, 0.9],
        [0.9, 1, 0.3, 0],
        [-0.2, 0.4, 0.6, 1.3],
        [np.nan, 0, 1, 1e30],
    ]
    image, boxes, images = f(2, 3, 6, 8), np.float32(boxes), np.int32([1, 0, 1, 0, 0])
    runs = [(image, boxes, images, np.int32(size)) for size in ([4, 7], [1, 3])]
    runs.append((image, boxes[:0], images[:0], np.int32([2, 2])))
    check(provider, "CropAndResize", runs, mode=mode, extrapolation_value=9.0)


@swept
@pytest.mark.parametrize(
    ("shape", "planes", "attributes"),
    [
        ((2, 2, 9), (1, 1), {"kernel_shape": [3], "strides": [2], "pads": [1, 2]}),
        ((2, 2, 5, 7), (1, 1), {"kernel_shape": [2, 3], "strides": [2, 1], "pads": [1, 0, 0, 1]}),
        ((2, 3, 5, 7), (1, 3), {"kernel_shape": [2, 2], "auto_pad": "SAME_LOWER"}),
        ((1, 2, 3, 4, 5), (1, 1), {"kernel_shape": [2, 2, 3]}),
    ],
)
def test_maxpool_with_mask(provider, shape, planes, attributes):
    """onnxruntime misplaces every plane of a mask but the first, so it pools one channel at a time."""

    def expect(x, mask):
        masks = np.broadcast_to(mask, (1, *shape[1:]))
        channels = [
            oracle("MaxpoolWithMask", x[:, [c]], masks[:, [c]], **attributes) for c in range(shape[1])
        ]
        return np.concatenate(channels, 1)

    mask = np.int32(rng.random((*planes, *shape[2:])) < 0.7)
    mask.flat[0] = 0
    check(provider, "MaxpoolWithMask", [(f(*shape), mask)], expect=expect, **attributes)


@swept
def test_word_conv_embedding(provider):
    def expect(words, *weights):  # onnxruntime leaves the row of an empty word unwritten
        return np.where(words[:, :1] > 0, oracle("WordConvEmbedding", words, *weights), 0)

    words = np.int32([[1, 2, 3, 4, 5], [3, 0, 0, 0, 0], [0, 0, 0, 0, 0], [2, 0, 4, 1, 0], [0, 3, 3, 0, 0]])
    weights = f(4, 1, 2, 3), f(4), f(6, 3)
    runs = [(words, *weights), (words[:2, :3], *weights)]
    check(
        provider,
        "WordConvEmbedding",
        runs,
        expect=expect,
        constant=[1, 2, 3],
        embedding_size=4,
        conv_window_size=2,
    )


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-10), (np.float32, 1e-4)])
def test_inverse(provider, dtype, tolerance):
    """The matrices are orthogonal, and the permutations among them need pivoting."""

    def matrices(size):
        shuffle = np.eye(size)[rng.permutation(size)]
        return np.stack([np.linalg.qr(f(size, size, dtype=np.float64)).Q * 3, shuffle]).astype(dtype)

    check(provider, "Inverse", [(matrices(size),) for size in (3, 35, 1)], rtol=tolerance, atol=tolerance)


def test_only_a_singular_matrix_has_an_inverse_of_nans(provider):
    x = np.float64([[[1, 2], [2, 4]], [[0, 2], [4, 0]]])
    (y,) = run(*single_node("Inverse", x, domain=MICROSOFT), provider)
    np.testing.assert_array_equal(y, [np.full((2, 2), np.nan), [[0, 0.25], [0.5, 0]]])


@swept
@pytest.mark.parametrize(
    ("dtype", "attributes"), [(np.float32, {"alpha": 0.5, "transB": 1}), (np.int64, {"transA": 1})]
)
def test_sparse_to_dense_matmul(provider, dtype, attributes):
    """onnxruntime takes A only as a sparse feed, not as a sparse weight."""
    values, b = np.array([2, -3, 5], dtype), (f(3, 3) * 9).astype(dtype)
    model, feeds = single_node("SparseToDenseMatMul", None, b, domain=MICROSOFT, **attributes)
    model.graph.node[0].input[0] = "a"
    tensors = numpy_helper.from_array(values, "a"), numpy_helper.from_array(np.array([1, 5, 6]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*tensors, [3, 3]))
    a = np.array([[0, 2, 0], [0, 0, -3], [5, 0, 0]], dtype)
    (y,) = run(model, feeds, provider)
    assert y.dtype == dtype
    np.testing.assert_allclose(y, a.T @ b if "transA" in attributes else a @ b.T / 2, rtol=1e-6)


@swept
@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "message"),
    [
        ("Inverse", [f(2, 3)], {}, "square matrix"),
        ("CropAndResize", [f(1, 1, 2, 2), f(1, 4), np.int32([1]), np.int32([2, 2])], {}, "not in the batch"),
        (
            "CropAndResize",
            [f(1, 1, 2, 2), f(1, 4), np.int32([0]), np.int32([0, 2])],
            {},
            "height and a width",
        ),
        ("MaxpoolWithMask", [f(1, 1, 4), np.int32([[[1]]])], {"kernel_shape": [2]}, "the mask has shape"),
        ("WordConvEmbedding", [np.int32([[1, 6]]), f(4, 1, 2, 3), f(4), f(6, 3)], {}, "character id"),
        ("WordConvEmbedding", [np.int32([[1]]), f(4, 1, 2, 3), f(4), f(6, 3)], {}, "does not fit words"),
        ("AttnLSTM", [*attn_lstm_inputs(1), np.int32([5, 6])], {}, "memory_seq_lens is out of range"),
    ],
)
def test_bad_operands(provider, op_type, inputs, attributes, message):
    with pytest.raises(gpurt.InvalidArgument, match=message):
        run(*single_node(op_type, *inputs, domain=MICROSOFT, **attributes), provider)


def test_a_model_in_onnxruntimes_blocked_layout_says_how_to_save_it_again():
    model, _ = single_node("ReorderInput", f(1, 8, 2, 2), domain="com.microsoft.nchwc")
    model.opset_import.append(onnx.OperatorSetIdProto(domain="com.microsoft.nchwc", version=1))
    with pytest.raises(gpurt.errors.NotImplemented, match=r"nchwc::ReorderInput.*ORT_ENABLE_EXTENDED"):
        session(model, CPU)


SPARSE_FEEDS = {
    "flat": ("sparse_coo_from_numpy", [np.int64([1, 5, 6])]),
    "coordinates": ("sparse_coo_from_numpy", [np.int64([[0, 1], [1, 2], [2, 0]])]),
    "csr": ("sparse_csr_from_numpy", [np.int64([1, 2, 0]), np.int64([0, 1, 2, 3, 3])]),
}


@swept
@pytest.mark.parametrize("form", SPARSE_FEEDS)
def test_a_sparse_input(provider, form):
    model, feeds = single_node("SparseToDenseMatMul", f(4, 3), f(3, 2), domain=MICROSOFT)
    model.graph.input[0].CopyFrom(helper.make_sparse_tensor_value_info("x0", onnx.TensorProto.FLOAT, [4, 3]))
    (maker, indices), values = SPARSE_FEEDS[form], np.float32([2, -3, 5])
    expected = np.float32([[0, 2, 0], [0, 0, -3], [5, 0, 0], [0, 0, 0]]) @ feeds["x1"]
    sparse, ours = (
        getattr(gpurt.SparseTensor, maker)([4, 3], values, *indices),
        session(model, provider),
    )
    np.testing.assert_allclose(ours.run(None, feeds | {"x0": sparse})[0], expected, rtol=1e-6)
    wrapped = {
        "x0": gpurt.OrtValue.ort_value_from_sparse_tensor(sparse),
        "x1": gpurt.OrtValue.ortvalue_from_numpy(feeds["x1"]),
    }
    np.testing.assert_allclose(ours.run_with_ort_values(None, wrapped)[0].numpy(), expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("maker", "indices", "message"),
    [
        ("sparse_coo_from_numpy", [[1, 6]], "within the shape"),
        ("sparse_coo_from_numpy", [[[0, 3], [1, 0]]], "within the shape"),
        ("sparse_coo_from_numpy", [[0.0, 1.0]], "must be integers"),
        ("sparse_coo_from_numpy", [[1]], "do not fit"),
        ("sparse_csr_from_numpy", [[0, 1], [0, 3, 2]], "must rise"),
        ("sparse_csr_from_numpy", [[0, -1], [0, 1, 2]], "within the shape"),
    ],
)
def test_bad_sparse_indices(maker, indices, message):
    with pytest.raises(gpurt.InvalidArgument, match=message):
        getattr(gpurt.SparseTensor, maker)([2, 3], f(2), *map(np.array, indices))
