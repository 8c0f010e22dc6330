"""Small nodes of each operator: those among ONNX's cases, and one for each operator that has none."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper

from tests.ops.onnx_cases import data_sets, node_cases
from tests.support import MICROSOFT, ML


class Example(NamedTuple):
    node: onnx.NodeProto
    opset: int
    feeds: dict  # arrays, lists of them for sequences, and dicts of 0-d ones for maps


EXAMPLES = defaultdict(list)


def _add(domain, op_types, *inputs, outputs=1, **attributes):
    names = ["" if value is None else f"x{index}" for index, value in enumerate(inputs)]
    feeds = {name: value for name, value in zip(names, inputs, strict=True) if name}
    results = [f"y{index}" for index in range(outputs)]
    opset = {"": onnx.defs.onnx_opset_version(), ML: 3, MICROSOFT: 1}[domain]
    for op_type in op_types.split():
        node = helper.make_node(op_type, names, results, domain=domain, **attributes)
        EXAMPLES[domain, op_type].append(Example(node, opset, feeds))


def f(*shape):
    return np.random.default_rng(0).uniform(0, 4, shape).astype(np.float32)


def codes(*shape):
    return f(*shape).astype(np.uint8)


def zeros(*shape, dtype=np.int64):
    return np.zeros(shape, dtype)


def _body(signature, *nodes):
    """A graph that declares no types, so that it serves for each."""
    inputs, outputs = (
        [onnx.ValueInfoProto(name=name) for name in side.split()] for side in signature.split("->")
    )
    return helper.make_graph([onnx.parser.parse_node(node) for node in nodes], "body", inputs, outputs)


def _standard():
    same, constant = _body("a -> b", "b = Identity(a)"), _body("-> b", "b = Constant<value_float = 1.0>()")
    carry = _body("i go a -> more b", "more = Identity(go)", "b = Identity(a)")
    _add("", "If", np.array(True), then_branch=constant, else_branch=constant)
    _add("", "Loop", np.array(2), np.array(True), f(2), body=carry)
    _add("", "Scan", f(2, 2), body=same, num_scan_inputs=1)
    _add("", "SequenceMap", [f(2), f(3)], body=same)
    _add("", "ConcatFromSequence", [f(2), f(3)], axis=0)
    _add("", "SequenceAt SequenceErase", [f(2), f(3)], zeros())
    _add("", "SequenceLength", [f(2), f(3)])
    _add("", "SequenceEmpty")
    _add("", "Optional SequenceConstruct", f(2))
    _add("", "RandomNormal RandomUniform", shape=[2])
    _add("", "Multinomial RandomNormalLike RandomUniformLike", f(2, 3), seed=1.0)
    _add("", "MaxRoiPool", f(1, 1, 4, 4), np.float32([[0, 0, 0, 3, 3]]), pooled_shape=[2, 2])
    ngrams = {"ngram_counts": [0], "ngram_indexes": [0], "min_gram_length": 1, "max_gram_length": 1}
    _add("", "TfIdfVectorizer", zeros(2), pool_strings=["a"], mode="TF", max_skip_count=0, **ngrams)


def _onnxruntimes_in_the_default_domain():
    image = f(1, 1, 4, 4)
    _add("", "Affine ParametricSoftplus ScaledTanh", image, alpha=1.0, beta=1.0)
    _add("", "Crop", image, border=[1, 1, 1, 1])
    _add("", "DynamicSlice", image, zeros(1), zeros(1) + 1)
    _add("", "ImageScaler", image, bias=[1.0])
    _add("", "MemcpyFromHost MemcpyToHost Scale", image)
    _add("", "SimplifiedLayerNormalization", image, f(4))


def _ml():
    rows, labels = f(3, 2), {"classlabels_strings": ["a", "b"], "outputs": 2}
    linear = {"coefficients": [1.0, 2.0]}
    leaf = {f"nodes_{name}ids": [0] for name in ("tree", "node", "feature", "truenode", "falsenode")}
    leaf |= {"nodes_modes": ["LEAF"], "nodes_values": [0.0]}

    def vote(prefix):
        return {f"{prefix}_{name}ids": [0] for name in ("tree", "node", "")} | {f"{prefix}_weights": [1.0]}

    _add(ML, "CastMap", {0: f()})
    _add(ML, "DictVectorizer", {0: f()}, int64_vocabulary=[0])
    _add(ML, "ZipMap", rows, classlabels_int64s=[0, 1])
    _add(ML, "CategoryMapper", zeros(2), cats_int64s=[0], cats_strings=["a"])
    _add(ML, "OneHotEncoder", rows, cats_int64s=[0])
    _add(ML, "OneHotEncoder", rows, cats_strings=["a"])
    for dtype in (np.int16, np.int32, np.int64, np.float32, np.float64):
        keys = onnx.numpy_helper.from_array(zeros(1, dtype=dtype))
        _add(ML, "LabelEncoder", rows, keys_tensor=keys, values_int64s=[1])
    _add(ML, "FeatureVectorizer", rows, inputdimensions=[2])
    _add(ML, "Imputer", rows, imputed_value_floats=[1.0], imputed_value_int64s=[1])
    _add(ML, "Normalizer Scaler", rows)
    _add(ML, "LinearRegressor", rows, **linear)
    _add(ML, "LinearClassifier", rows, **linear, **labels)
    _add(ML, "SVMRegressor", rows, rho=[0.0], **linear)
    _add(ML, "SVMClassifier", f(3, 1), rho=[0.0], **linear, **labels)
    _add(ML, "TreeEnsembleRegressor", rows, n_targets=1, **leaf, **vote("target"))
    _add(ML, "TreeEnsembleClassifier", rows, **leaf, **vote("class"), **labels)


def _microsoft():
    def add(*arguments, **attributes):
        _add(MICROSOFT, *arguments, **attributes)

    x, row, angles, ids = f(1, 2, 16), f(16), f(4, 8), zeros(1, 2, dtype=np.int32)
    add("FastGelu Gelu MurmurHash3 QuickGelu ScaledSiLU Trilu", x)
    add("CDist SwiGLU", f(2, 4), f(2, 4))
    add("BiasDropout BiasGelu BiasSplitGelu", x, row)
    add("BiasAdd", x, row, x)
    add("BiasSoftmax", x, x, is_inner_broadcast=0)
    add("FusedGemm FusedMatMul GemmFastGelu TransposeMatMul", f(2, 16), f(16, 4))
    add("FusedConv NhwcConv", f(1, 2, 2, 2), f(3, 2, 2, 2))
    add("GatherND", x, zeros(1, 2))
    add("SkipLayerNormalization SkipSimplifiedLayerNormalization", x, x, row)
    add("EmbedLayerNormalization", ids, None, f(3, 16), f(3, 16), None, row, row)
    add("GroupNorm", x[None], row, row, groups=2, activation=0)
    add("SkipGroupNorm", x[None], row, row, x[None], groups=2, activation=0)
    add("Tokenizer", np.array(["a b"], object), mark=0, mincharnum=1, pad_value="", separators=[" "])

    add("Attention", x, f(16, 48), f(48), num_heads=1)
    add("MultiHeadAttention", x, x, x, num_heads=1)
    add(
        "GroupQueryAttention",
        x,
        x,
        x,
        None,
        None,
        np.int32([1]),
        np.array(2, np.int32),
        num_heads=1,
        kv_num_heads=1,
    )
    sequences, blocks = (np.int32([0, 2]), np.int32([0]), np.int32([[0]])), f(1, 16, 1, 16)
    add("PagedAttention", x[0], x[0], x[0], blocks, blocks, *sequences, num_heads=1, kv_num_heads=1)
    add("RotaryEmbedding", x, zeros(1, 2), angles, angles)
    add("MRotaryEmbedding", x, zeros(3, 1, 2), angles, angles, mrope_section=[4, 2, 2], num_heads=1)
    add("MoE", f(2, 4), f(2, 2), f(2, 4, 4), None, f(2, 4, 4), k=1)
    add("QMoE", f(2, 4), f(2, 2), codes(2, 4, 2), f(2, 4), None, codes(2, 4, 2), f(2, 4), k=1)

    offsets, sums = np.int32([[0, 1]]), np.int32([0, 2])
    add("RemovePadding", x, np.int32([1]), outputs=4)
    add("RestorePadding", x[0], offsets)
    add("PackedAttention", x[0], f(16, 48), f(48), offsets, sums, num_heads=1)
    add("PackedMultiHeadAttention", *[x[0]] * 3, None, offsets, sums, num_heads=1)
    add("RelativePositionBias", f(4, 2), np.array(2), np.array(2), max_distance=8)
    add("GatedRelativePositionBias", x, row, f(1, 1, 2, 2), f(16, 2), f(2), f(1, 1, 1, 1), num_heads=1)
    add("GemmaRotaryEmbedding", x, *[x[None].astype(np.float16)] * 4, outputs=2)

    add("ConvTransposeWithDynamicPads", f(1, 2, 2, 2), f(2, 1, 2, 2), zeros(4))
    add("ExpandDims", x, zeros(dtype=np.int32))
    add("GridSample", f(1, 1, 2, 2), f(1, 2, 2, 2))
    add("Pad", row, zeros(2) + 1)
    add("Range", f(1), f(1) + 2)
    add("UnfoldTensor", row, size=2)
    add("Unique", row, outputs=3)

    add("CausalConvWithState", x, f(2, 1, 3), outputs=2)
    add("GatedAdd", x, x, f(1, 2, 1))
    add("GatedRMSNorm", x, row, x)
    add("GatedDeltaNet", *[f(1, 2, 1, 16)] * 3, None, -f(1, 2, 1), f(1, 2, 1) / 4)
    add("LinearAttention", x, x, x, q_num_heads=1, kv_num_heads=1, update_rule="linear", outputs=2)
    add("LinearAttentionGate", x, row, row)

    grid = f(), codes()
    image, matrix, weights = (codes(1, 2, 2, 2), *grid), codes(2, 16), codes(16, 4)
    add("QuantizeLinear", x, *grid)
    add("DequantizeLinear", *image)
    add("QLinearGlobalAveragePool QLinearLeakyRelu QLinearSigmoid", *image, *grid)
    add("QLinearAdd QLinearConv QLinearMul", *image, *image, *grid)
    add("QLinearAveragePool", *image, *grid, kernel_shape=[2, 2])
    add("QLinearConcat", *grid, *image, *image, axis=0)
    add("QLinearReduceMean", *image, *grid, axes=[1], keepdims=1)
    add("QLinearSoftmax", *image, *grid, opset=13)
    add("QLinearWhere", np.array([True, False]), *image, *image, *grid)
    add("QGemm", matrix, *grid, weights, *grid)
    add("QAttention", matrix[None], codes(16, 48), f(48), f(), f(), num_heads=1)
    add("DynamicQuantizeMatMul", x, weights, *grid)
    add("MatMulIntegerToFloat", matrix, weights, f(), f())
    add("MatMulNBits", x, codes(4, 1, 8), f(4, 1), K=16, N=4, block_size=16)
    add("GatherBlockQuantized", matrix, zeros(1), f(2, 1), bits=8, block_size=16)
    add("GatherBlockQuantized", matrix, zeros(1), f(2, 1), bits=4, block_size=16)
    add("MatMulBnb4", x, codes(32), f(4), K=16, N=4, block_size=16, quant_type=1)
    add("MatMulInteger16", *[zeros(2, 2, dtype=np.int16)] * 2)
    add("NhwcMaxPool", image[0], kernel_shape=[2, 2])
    tables = matrix, matrix, None, codes(16), codes(16)
    add("QEmbedLayerNormalization", ids, None, *tables, None, *[f()] * 5, *[codes()] * 5, outputs=2)
    gates = codes(1, 16, 64)
    add("DynamicQuantizeLSTM", x, gates, gates, *[None] * 5, *[f(1), codes(1)] * 2, hidden_size=16)


def _microsoft_layers():
    def add(*arguments, **attributes):
        _add(MICROSOFT, *arguments, **attributes)

    x, image, ids, sums = f(1, 2, 16), f(1, 1, 2, 2), zeros(1, 2, dtype=np.int32), np.int32([0, 2])
    attention = f(1, 1, 1), f(1, 1, 1), f(1, 1), f(2, 1, 1)
    add("AttnLSTM", x, f(1, 4, 17), f(1, 4, 1), *[None] * 5, *attention, hidden_size=1)
    add("CropAndResize", image, f(1, 4), np.int32([0]), np.int32([2, 2]))
    add("Inverse", image)
    add("MaxpoolWithMask", image, np.int32(image), kernel_shape=[2, 2])
    add("SparseToDenseMatMul", f(2, 2), f(2, 2))
    add("WordConvEmbedding", ids, image, f(1), f(1, 2))

    add("BranchwiseRMSNorm", x)
    add("HyperConnectionPreMix", x, f(1, 2))
    add("HyperConnectionPostMix", x, f(1, 16), f(1, 2))
    add("EngramGate", x[None], x[None], f(1, 1, 16), f(2, 16), f(2, 16))
    add("MoEGroupRouter", x, f(16), top_k=1)
    hashing, tables = {"max_ngram_size": 2, "n_head_per_ngram": 1, "pad_id": 0}, (sums, np.int32([3]))
    add("NGramHashMapping", ids, *tables, **hashing)
    add("VarlenNGramHashMapping", ids[0], *tables, sums, **hashing)
    add("VarlenCausalConvWithState", x[0], f(16, 1, 2), sums, None, f(1, 16, 1), outputs=2)
    cache, layout = f(1, 1, 16, 16), (np.int32([[0, 1]]), np.int32([[0]]))
    heads = {"num_heads": 1, "kv_num_heads": 1, "sparse_block_size": 16}
    add("SparseAttention", x, x, x, cache, cache, *layout, sums[1:], sums[1:], outputs=3, **heads)

    packed, sizes = (codes(4, 1, 8), f(4, 1), None), {"K": 16, "block_size": 16}
    add("MatMulNBitsQkv", x, None, f(16), *packed * 3, Nq=4, Nkv=4, outputs=3, **sizes)
    add("MatMulNBitsMlp", x, None, None, *packed * 2, N=4, activation="silu", **sizes)
    add("MatMulFpQ4", x, codes(21), np.int64([16, 1]))
    add("GatherPacked", codes(2, 18), zeros(1), K=32, packed_type=2)
    add("GemmFloat8", f(2, 2), f(2, 2))
    add("MatMulBlockQuantizedFp8Weight", np.float16(x), f(4, 16).astype("float8_e4m3fn"), f(4, 1))
    add("MatMulBlockQuantizedFp4Weight", np.float16(x), codes(4, 8), codes(4, 1), f())


def _searches():
    def add(*arguments, **attributes):
        _add(MICROSOFT, *arguments, **attributes)

    def integers(*values):
        return np.array(values, np.int32)

    def search(op_types, source, model_type, *inputs, **subgraphs):
        tokens = {"eos_token_id": 1, "pad_token_id": 1, "decoder_start_token_id": 0}
        graphs = {name: onnx.parser.parse_graph(f"{name} {text}") for name, text in subgraphs.items()}
        add(op_types, source, integers(3), *inputs, model_type=model_type, **tokens, **graphs)

    logits = "logits = Constant<value = float[1, 1, 2] {1, 0}>()"
    gpt = f"(int32[1, 1] input_ids) => (logits) {{ {logits} }}"
    encoder = "(x) => (k, v) { axes = Constant<value_ints = [0]>() k = Unsqueeze(x, axes) v = Neg(k) }"
    decoder = f"(input_ids, k, v, cross_k, cross_v) => (logits, a, b) {{ {logits} a = Neg(k) b = Neg(v) }}"
    one_beam = None, integers(1), integers(1)
    search("GreedySearch Sampling", integers([0]), 0, decoder=gpt)
    search("BeamSearch", integers([0]), 0, *one_beam, decoder=gpt)
    search("BeamSearch WhisperBeamSearch", f(1, 2, 2), 2, *one_beam, encoder=encoder, decoder=decoder)
    add("NGramRepeatBlock", zeros(1, 3), f(1, 4), ngram_size=2)
    add("DynamicTimeWarping", f(2, 3))
    add("BifurcationDetector", zeros(3), zeros(2), zeros(1), outputs=2)
    add("DecoderMaskedMultiHeadAttention", f(1, 1, 8), *f(2, 1, 1, 3, 8), num_heads=1)
    operands = f(1, 1, 8), f(8, 24), f(24), None, f(2, 1, 1, 3, 8), None, integers(1)
    add("DecoderMaskedSelfAttention", *operands, outputs=2, num_heads=1, past_present_share_buffer=1)


def _from_onnx():
    for case in sorted(node_cases().values(), key=lambda case: (len(case.name), case.name)):
        node, *others = case.model.graph.node
        feeds, _ = next(data_sets(case))
        if not others and not any(feed is None for feed in feeds.values()):
            (opset,) = (each.version for each in case.model.opset_import if each.domain == node.domain)
            EXAMPLES[node.domain, node.op_type].append(Example(node, opset, feeds))


_standard()
_onnxruntimes_in_the_default_domain()
_ml()
_microsoft()
_microsoft_layers()
_searches()
_from_onnx()
