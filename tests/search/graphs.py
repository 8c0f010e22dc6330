"""GPT-2, T5 and Whisper as the subgraphs of a search node, with a checkpoint's weights or seeded ones."""

import itertools
import zlib
from dataclasses import dataclass, field

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from tests.support import MICROSOFT, declare, make_model

SHARED_BUFFER_INPUTS = {
    "past_sequence_length": [1],
    "beam_width": [1],
    "cache_indirection": ["batch", "beams", "max_length"],
}
EMBEDDINGS = ("wte.weight", "wpe.weight", "shared.weight", "tokens.weight", "positions.weight")
CONTRIB = {"Attention", "FastGelu", "MultiHeadAttention"}


@dataclass
class Checkpoint:
    """A model's sizes, and its weights under transformers' names. With no weights, it draws them."""

    vocabulary: int = 23
    hidden: int = 16
    heads: int = 2
    layers: int = 2
    weights: dict | None = None
    dtype: type = np.float32
    used: dict = field(default_factory=dict)  # the weights that subgraphs have asked for

    def weight(self, name, *shape, transposed=False):
        key = name + ".T" * transposed
        if key not in self.used:
            if self.weights is None:
                array = np.random.default_rng(zlib.crc32(name.encode())).normal(0, 1, shape)
                array *= 1 if name.endswith(EMBEDDINGS) else 0.25 if len(shape) > 1 else 0.05
                array += name.endswith("weight") and len(shape) == 1
            else:
                array = self.weights[name]
            self.used[key] = (array.T if transposed else array).astype(self.dtype)
        return key

    def cache_shape(self, length):
        return ["batch", self.heads, length, self.hidden // self.heads]


class Subgraph:
    """Builds a graph: `g.Add(a, b)` appends a node, and returns its output's name."""

    def __init__(self, name, checkpoint):
        self.name, self.c, self.weight = name, checkpoint, checkpoint.weight
        self.nodes, self.inputs, self.outputs, self.constants = [], [], [], []
        self._names = (f"{name}_{index}" for index in itertools.count())

    def __getattr__(self, op_type):
        def add(*inputs, outputs=1, **attributes):
            names = [next(self._names) for _ in range(outputs)]
            domain = MICROSOFT if op_type in CONTRIB or op_type.startswith("DecoderMasked") else ""
            operands = [x if isinstance(x, str) else self._constant(x) for x in inputs]
            self.nodes.append(helper.make_node(op_type, operands, names, domain=domain, **attributes))
            return names[0] if outputs == 1 else names

        return add

    def _constant(self, value):
        self.constants.append(numpy_helper.from_array(np.asarray(value), next(self._names)))
        return self.constants[-1].name

    def input(self, name, shape, dtype=np.int32):
        self.inputs.append(declare(name, dtype, shape))
        return name

    def output(self, name, value, shape):
        self.nodes.append(helper.make_node("Identity", [value], [name]))
        self.outputs.append(declare(name, self.c.dtype, shape))

    def shared_buffer_inputs(self, count):
        return [self.input(*each) for each in list(SHARED_BUFFER_INPUTS.items())[:count]]

    def linear(self, x, name, rows, columns, bias=True):
        y = self.MatMul(x, self.weight(f"{name}.weight", columns, rows, transposed=True))
        return self.Add(y, self.weight(f"{name}.bias", columns)) if bias else y

    def logits(self, x, embeddings):
        """A seeded model has a head of its own, since a tied one only repeats the last token."""
        y = self.linear(
            x, embeddings if self.c.weights else "head", self.c.hidden, self.c.vocabulary, bias=False
        )
        self.output("logits", y, ["batch", "new", self.c.vocabulary])

    def layer_norm(self, x, name):
        return self.LayerNormalization(
            x, *(self.weight(f"{name}.{each}", self.c.hidden) for each in ("weight", "bias"))
        )

    def heads(self, x):
        return self.Transpose(self.Reshape(x, [0, 0, self.c.heads, -1]), perm=[0, 2, 1, 3])

    def size(self, x, axis):
        return self.Gather(self.Shape(x), axis)

    def graph(self):
        return helper.make_graph(self.nodes, self.name, self.inputs, self.outputs, self.constants)


def gpt2(c, name="decoder", shared_inputs=0, masked=False):
    """`shared_inputs` counts the inputs that go with shared buffers: 0, 1 or 3."""
    g, hidden = Subgraph(name, c), c.hidden
    ids, positions = (g.input(each, ["batch", "new"]) for each in ("input_ids", "position_ids"))
    mask = g.input("attention_mask", ["batch", "total"])
    pasts = [g.input(f"past_{i}", [2, *c.cache_shape("past")], c.dtype) for i in range(c.layers)]
    shared = g.shared_buffer_inputs(shared_inputs)

    def affine(name, rows, columns):
        return g.weight(f"{name}.weight", rows, columns), g.weight(f"{name}.bias", columns)

    def dense(x, *layer):
        weight, bias = affine(*layer)
        return g.Add(g.MatMul(x, weight), bias)

    table, presents = ("transformer.wte.weight", c.vocabulary, hidden), []
    x = g.Add(
        g.Gather(g.weight(*table), ids), g.Gather(g.weight("transformer.wpe.weight", 64, hidden), positions)
    )
    for index, past in enumerate(pasts):
        layer = f"transformer.h.{index}"
        operands = (
            g.layer_norm(x, f"{layer}.ln_1"),
            *affine(f"{layer}.attn.c_attn", hidden, 3 * hidden),
            mask,
            past,
        )
        settings = {"outputs": 2, "num_heads": c.heads, "past_present_share_buffer": int(bool(shared))}
        if masked:
            y, present = g.DecoderMaskedSelfAttention(*operands, "", *shared, **settings)
        else:
            y, present = g.Attention(*operands, "", *shared[:1], unidirectional=1, **settings)
        presents.append(present)
        x = g.Add(x, dense(y, f"{layer}.attn.c_proj", hidden, hidden))
        y = g.FastGelu(dense(g.layer_norm(x, f"{layer}.ln_2"), f"{layer}.mlp.c_fc", hidden, 4 * hidden))
        x = g.Add(x, dense(y, f"{layer}.mlp.c_proj", 4 * hidden, hidden))
    g.logits(g.layer_norm(x, "transformer.ln_f"), "transformer.wte")
    for index, present in enumerate(presents):
        g.output(f"present_{index}", present, [2, *c.cache_shape("present")])
    return g.graph()


def _cache_names(prefix, kind, c):
    return [f"{prefix}_{side}_{kind}_{layer}" for layer in range(c.layers) for side in ("key", "value")]


def _cache_inputs(g):
    return [
        [g.input(name, g.c.cache_shape(kind), g.c.dtype) for name in _cache_names("past", kind, g.c)]
        for kind in ("self", "cross")
    ]


def _cache_outputs(g, kind, caches):
    for name, cache in zip(_cache_names("present", kind, g.c), caches, strict=True):
        g.output(name, cache, g.c.cache_shape(f"present_{kind}"))


def _attend(g, query, key, value, bias=None):
    """Attention on heads, with no scale. Returns its output and its scores."""
    scores = g.MatMul(g.heads(query), g.Transpose(key, perm=[0, 1, 3, 2]))
    weights = g.Softmax(scores if bias is None else g.Add(scores, bias))
    return g.Reshape(g.Transpose(g.MatMul(weights, value), perm=[0, 2, 1, 3]), [0, 0, -1]), scores


def _self_attend(g, query, key, value, pasts, bias=None):
    """Returns the output, and the present key and value."""
    caches = [g.heads(key), g.heads(value)]
    if pasts:
        caches = [g.Concat(past, new, axis=2) for past, new in zip(pasts, caches, strict=True)]
    return _attend(g, query, *caches, bias)[0], *caches


def _key_distances(g, start, count):
    """Each key's position less each query's, as [count, start + count]."""
    total = g.Add(start, count)
    return g.Sub(g.Range(0, total, 1), g.Unsqueeze(g.Range(start, total, 1), [1]))


def _hidden_where(g, condition):
    return g.Where(condition, g.c.dtype(-1e4), g.c.dtype(0))


def _t5_norm(g, x, name):
    mean_square = g.ReduceMean(g.Mul(x, x), [-1])
    return g.Mul(
        g.Div(x, g.Sqrt(g.Add(mean_square, np.float32(1e-6)))), g.weight(f"{name}.weight", g.c.hidden)
    )


def _t5_position_bias(g, stack, distances):
    distance, half = np.arange(-128, 129), 16 if stack == "encoder" else 32
    size = abs(distance) if stack == "encoder" else np.maximum(-distance, 0)
    far = half // 2 + (np.log(np.maximum(size, 1) * 2 / half) / np.log(256 / half) * half / 2 + 1e-6).astype(
        int
    )
    buckets = np.where(size < half // 2, size, np.minimum(far, half - 1)) + (32 - half) * (distance > 0)
    table = g.weight(f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias.weight", 32, g.c.heads)
    chosen = g.Gather(buckets, g.Add(g.Clip(distances, -128, 128), 128))
    return g.Transpose(g.Gather(table, chosen), perm=[2, 0, 1])


def _t5_projection(g, x, name):
    return g.linear(x, name, g.c.hidden, g.c.hidden, bias=False)


def _t5_stack(g, stack, ids, mask, pasts=(), crosses=()):
    """Returns the hidden states and the self-attention caches."""
    hidden, presents = g.c.hidden, []
    padding = g.Unsqueeze(_hidden_where(g, g.Equal(mask, np.int32(0))), [1, 2])
    distances = _key_distances(g, g.size(pasts[0], 2) if pasts else 0, g.size(ids, 1))
    hiding = _hidden_where(g, g.Greater(distances, 0)) if crosses else padding
    bias = g.Add(_t5_position_bias(g, stack, distances), hiding)
    x = g.Gather(g.weight("shared.weight", g.c.vocabulary, hidden), ids)
    for index in range(g.c.layers):
        layer, own = f"{stack}.block.{index}.layer", slice(2 * index, 2 * index + 2)
        y = _t5_norm(g, x, f"{layer}.0.layer_norm")
        y, *caches = _self_attend(
            g, *(_t5_projection(g, y, f"{layer}.0.SelfAttention.{each}") for each in "qkv"), pasts[own], bias
        )
        presents += caches
        x = g.Add(x, _t5_projection(g, y, f"{layer}.0.SelfAttention.o"))
        if crosses:
            query = _t5_projection(g, _t5_norm(g, x, f"{layer}.1.layer_norm"), f"{layer}.1.EncDecAttention.q")
            y, _ = _attend(g, query, *crosses[own], padding)
            x = g.Add(x, _t5_projection(g, y, f"{layer}.1.EncDecAttention.o"))
        mlp = f"{layer}.{2 if crosses else 1}"
        y = g.Relu(
            g.linear(
                _t5_norm(g, x, f"{mlp}.layer_norm"),
                f"{mlp}.DenseReluDense.wi",
                hidden,
                4 * hidden,
                bias=False,
            )
        )
        x = g.Add(x, g.linear(y, f"{mlp}.DenseReluDense.wo", 4 * hidden, hidden, bias=False))
    return _t5_norm(g, x, f"{stack}.final_layer_norm"), presents


def _t5_logits(g, ids, mask, pasts, crosses):
    x, presents = _t5_stack(g, "decoder", ids, mask, pasts, crosses)
    x = g.Mul(x, np.float32(g.c.hidden**-0.5 if g.c.weights else 1))
    g.logits(x, "shared")
    return presents


def t5_encoder(c, runs_prompt=True):
    g = Subgraph("encoder", c)
    ids, mask = (
        g.input(each, ["batch", "source"]) for each in ("encoder_input_ids", "encoder_attention_mask")
    )
    states, _ = _t5_stack(g, "encoder", ids, mask)
    names = (f"decoder.block.{i}.layer.1.EncDecAttention.{each}" for i in range(c.layers) for each in "kv")
    crosses = [g.heads(_t5_projection(g, states, name)) for name in names]
    if runs_prompt:
        presents = _t5_logits(g, g.input("decoder_input_ids", ["batch", "new"]), mask, (), crosses)
        g.output("encoder_hidden_states", states, ["batch", "source", c.hidden])
        _cache_outputs(g, "self", presents)
    _cache_outputs(g, "cross", crosses)
    return g.graph()


def t5_decoder(c, new=1, optional_inputs=False):
    g = Subgraph("decoder", c)
    ids = g.input("input_ids", ["batch", new])
    if optional_inputs:
        g.input("encoder_input_ids", ["batch", "source"])
    mask = g.input("encoder_attention_mask", ["batch", "source"])
    if optional_inputs:
        g.input("encoder_hidden_states", ["batch", "source", c.hidden], c.dtype)
    _cache_outputs(g, "self", _t5_logits(g, ids, mask, *_cache_inputs(g)))
    return g.graph()


def _whisper_projections(g, x, name, which):
    hidden = g.c.hidden
    results = {each: g.linear(x, f"{name}.{each}_proj", hidden, hidden, bias=each != "k") for each in which}
    return [
        g.Mul(y, g.c.dtype((hidden // g.c.heads) ** -0.5)) if each == "q" else y
        for each, y in results.items()
    ]


def _whisper_stack(g, stack, x, pasts=(), crosses=(), bias=None, shared=()):
    """Returns the hidden states, the self-attention caches, and the cross-attention scores."""
    hidden, presents, cross_qk = g.c.hidden, [], []
    for index in range(g.c.layers):
        layer, own = f"model.{stack}.layers.{index}", slice(2 * index, 2 * index + 2)
        y = g.layer_norm(x, f"{layer}.self_attn_layer_norm")
        qkv = _whisper_projections(g, y, f"{layer}.self_attn", "qkv")
        if shared:
            settings = {"outputs": 3, "num_heads": g.c.heads, "scale": 1.0, "past_present_share_buffer": 1}
            y, *caches = g.DecoderMaskedMultiHeadAttention(*qkv, "", "", *pasts[own], *shared, **settings)
        else:
            y, *caches = _self_attend(g, *qkv, pasts[own], bias)
        presents += caches
        x = g.Add(x, g.linear(y, f"{layer}.self_attn.out_proj", hidden, hidden))
        if crosses:
            y = g.layer_norm(x, f"{layer}.encoder_attn_layer_norm")
            y, scores = _attend(g, *_whisper_projections(g, y, f"{layer}.encoder_attn", "q"), *crosses[own])
            cross_qk.append(scores)
            x = g.Add(x, g.linear(y, f"{layer}.encoder_attn.out_proj", hidden, hidden))
        y = g.Gelu(g.linear(g.layer_norm(x, f"{layer}.final_layer_norm"), f"{layer}.fc1", hidden, 4 * hidden))
        x = g.Add(x, g.linear(y, f"{layer}.fc2", 4 * hidden, hidden))
    return g.layer_norm(x, f"model.{stack}.layer_norm"), presents, cross_qk


def _whisper_logits(g, ids, start, pasts, crosses, shared=()):
    c, count = g.c, g.size(ids, 1)
    positions = g.Gather(
        g.weight("model.decoder.embed_positions.weight", 64, c.hidden), g.Range(start, g.Add(start, count), 1)
    )
    x = g.Add(g.Gather(g.weight("model.decoder.embed_tokens.weight", c.vocabulary, c.hidden), ids), positions)
    bias = _hidden_where(g, g.Greater(_key_distances(g, start, count), 0))
    x, presents, cross_qk = _whisper_stack(g, "decoder", x, pasts, crosses, bias, shared)
    g.logits(x, "model.decoder.embed_tokens")
    return presents, cross_qk


def whisper_encoder(c, mels=4, frames=10):
    g = Subgraph("encoder", c)
    x = g.input("encoder_input_ids", ["batch", mels, frames], c.dtype)
    for stride, channels in ((1, mels), (2, c.hidden)):
        name = f"model.encoder.conv{stride}"
        filters, bias = g.weight(f"{name}.weight", c.hidden, channels, 3), g.weight(f"{name}.bias", c.hidden)
        x = g.Gelu(g.Conv(x, filters, bias, pads=[1, 1], strides=[stride]))
    x = g.Add(
        g.Transpose(x, perm=[0, 2, 1]),
        g.weight("model.encoder.embed_positions.weight", frames // 2, c.hidden),
    )
    states, _, _ = _whisper_stack(g, "encoder", x)
    names = (f"model.decoder.layers.{index}.encoder_attn" for index in range(c.layers))
    crosses = [g.heads(y) for name in names for y in _whisper_projections(g, states, name, "kv")]
    presents, _ = _whisper_logits(g, g.input("decoder_input_ids", ["batch", "new"]), 0, (), crosses)
    g.output("encoder_hidden_states", states, ["batch", frames // 2, c.hidden])
    _cache_outputs(g, "self", presents)
    _cache_outputs(g, "cross", crosses)
    return g.graph()


def whisper_decoder(c, masked=False, outputs_cross_qk=False):
    g = Subgraph("decoder", c)
    ids = g.input("input_ids", ["batch", 1])
    pasts, crosses = _cache_inputs(g)
    shared = g.shared_buffer_inputs(3 * masked)
    start = g.Cast(g.Gather(shared[0], 0), to=TensorProto.INT64) if masked else g.size(pasts[0], 2)
    presents, cross_qk = _whisper_logits(g, ids, start, pasts, crosses, shared)
    _cache_outputs(g, "self", presents)
    for index, scores in enumerate(cross_qk if outputs_cross_qk else ()):
        g.output(f"output_cross_qk_{index}", scores, ["batch", c.heads, 1, "cross"])
    return g.graph()


_BEAM_INPUTS = (
    "input_ids max_length min_length num_beams num_return_sequences length_penalty repetition_penalty "
    "vocab_mask prefix_vocab_mask attention_mask decoder_input_ids logits_processor"
)
_GREEDY_INPUTS = (
    "input_ids max_length min_length repetition_penalty vocab_mask prefix_vocab_mask attention_mask"
)
INPUTS = {
    "BeamSearch": _BEAM_INPUTS,
    "WhisperBeamSearch": f"{_BEAM_INPUTS} cross_qk_layer_head extra_decoding_ids temperature",
    "GreedySearch": _GREEDY_INPUTS,
    "Sampling": f"{_GREEDY_INPUTS} presence_mask seed",
}


def as_feeds(**inputs):
    """Makes arrays of a search's inputs: one element for a number, and int32 for integers."""
    arrays = {name: np.atleast_1d(value) for name, value in inputs.items()}
    types = {np.dtype(int): np.int32, np.dtype(float): np.float32, np.dtype(bool): np.int32}
    return {name: x.astype(types.get(x.dtype, x.dtype)) for name, x in arrays.items()}


def search_model(op_type, c, feeds, outputs=("sequences",), **attributes):
    """A model of one search node, which has the optional inputs that `feeds` has."""
    inputs = [name if name in feeds else "" for name in INPUTS[op_type].split()]
    node = helper.make_node(op_type, inputs, outputs, name="search", domain=MICROSOFT, **attributes)
    # As in onnxruntime's converters, the main graph holds only the weights that every subgraph reads.
    graphs = [each.g for each in node.attribute if each.HasField("g")]
    reads = [{name for each in graph.node for name in each.input} & c.used.keys() for graph in graphs]
    shared = set.intersection(*reads)
    for graph, names in zip(graphs, reads, strict=True):
        graph.initializer.extend(
            numpy_helper.from_array(c.used[name], name) for name in sorted(names - shared)
        )
    model = make_model([node], feeds, [], {name: c.used[name] for name in sorted(shared)})
    model.graph.output.extend(
        declare(name, np.int32 if name == "sequences" else np.float32) for name in outputs if name
    )
    return model
