"""Whole paged decoders, from `session.paged_kv_cache` or the builder, against the same model unpaged."""

import dataclasses

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import gpurt
from gpurt.llm.writer import SMOLLM2_135M, Architecture, write_seeded_model
from gpurt.prims.notes import NoteKind
from tests import emulator
from tests.llm.families import built_folder
from tests.support import CPU, CUDA, MICROSOFT, note_kinds, oracle_session, session
from tests.support.attention_paging import PagedDecoder
from tests.support.decoding import Decoder

PAGED = {"session.paged_kv_cache": "16"}
TINY = Architecture(layers=2, hidden_size=64, mlp_size=96, heads=4, kv_heads=2, head_size=16, vocab_size=64)
# For each step, the new tokens of each sequence that takes part.
STEPS = [{0: 30, 1: 5}, {0: 1, 1: 13, 2: 1}, {2: 1, 0: 1, 1: 1}, {1: 1}, {2: 17}]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    architecture = dataclasses.replace(TINY, qk_norm=True, window=9, windowed_layers=(0,))
    return write_seeded_model(tmp_path_factory.mktemp("tiny"), architecture, "float32")


def whole_logits(unpaged, tokens):
    """The logits of one sequence, computed in one run of an unpaged session."""
    inputs = {each.name: each for each in unpaged.get_inputs()}
    feeds = {
        "input_ids": tokens,
        "attention_mask": np.ones_like(tokens),
        "position_ids": np.arange(len(tokens)),
    }
    feeds = {name: array[None] for name, array in feeds.items() if name in inputs}
    for name in inputs.keys() - feeds.keys():
        _, heads, _, size = inputs[name].shape
        dtype = np.float16 if inputs[name].type == "tensor(float16)" else np.float32
        feeds[name] = np.zeros((1, heads, 64, size if isinstance(size, int) else TINY.head_size), dtype)
    return unpaged.run(["logits"], feeds)[0][0].astype(np.float32)


def check_steps(paged, unpaged, tolerance):
    texts = np.random.default_rng(0).integers(TINY.vocab_size, size=(3, 32))
    expected = [whole_logits(unpaged, text) for text in texts]
    decoder = PagedDecoder(paged, TINY.head_size, sequences=3, blocks_each=2)
    for step in STEPS:
        spans = {at: slice(decoder.lengths[at], decoder.lengths[at] + count) for at, count in step.items()}
        logits = decoder.feed({at: texts[at, span] for at, span in spans.items()})
        wanted = np.concatenate([expected[at][span] for at, span in spans.items()])
        np.testing.assert_allclose(logits, wanted, rtol=0, atol=tolerance)
    assert NoteKind.NOT_IN_PLACE not in note_kinds(paged)


def test_the_rewritten_model_has_the_builders_inputs(tiny):
    ours = session(tiny, CPU, PAGED | {"session.gqa_value_layout": "BNHS"})
    cache = ["num_blocks", 16, 2, 16]
    assert {each.name: each.shape for each in ours.get_inputs()} == {
        "input_ids": ["num_tokens"],
        **{f"past_key_values.{layer}.{side}": cache for layer in range(2) for side in ("key", "value")},
        "cumulative_sequence_lengths": ["batch_size + 1"],
        "past_sequence_lengths": ["batch_size"],
        "block_table": ["batch_size", "max_num_blocks"],
    }
    assert [each.shape for each in ours.get_outputs()] == [["num_tokens", 64], *[cache] * 4]


@pytest.mark.parametrize(
    "provider", [CPU, pytest.param(CUDA, marks=[pytest.mark.emulated, pytest.mark.sweep])]
)
def test_ragged_steps_match_each_sequence_alone(tiny, provider):
    check_steps(session(tiny, provider, PAGED), session(tiny, CPU), 1e-4)


@pytest.mark.oracles
@pytest.mark.parametrize("family", ["gemma2", "gemma3", "gemma4", "gemma4-moe", "phi4"])
def test_the_builders_models_are_rewritten(family, provider):
    path = built_folder(family) / "model.onnx"
    unpaged = session(path, CPU) if "moe" in family else oracle_session(path)  # onnxruntime lacks its GeGLU
    check_steps(session(path, provider, PAGED), unpaged, 2e-4)


@pytest.mark.oracles
def test_a_pruned_head_gives_every_tokens_logits():
    pruned = built_folder("gemma2", prune_lm_head="true") / "model.onnx"
    check_steps(session(pruned, CPU, PAGED), oracle_session(built_folder("gemma2") / "model.onnx"), 2e-4)


@pytest.mark.oracles
@pytest.mark.parametrize("family", ["gemma2", "gemma3", "phi4"])
def test_the_builders_paged_models(family, provider):
    paged = built_folder(family, "fp16", "cuda", use_paged_attention="true", paged_block_size=16)
    unpaged = session(built_folder(family, "fp16", "cuda") / "model.onnx", provider)
    check_steps(session(paged / "model.onnx", provider, PAGED), unpaged, 0.03)


@pytest.mark.oracles
@pytest.mark.parametrize(("family", "reason"), [("lfm2", "past.0.conv"), ("phi4-mini", "has a subgraph")])
def test_the_builders_models_that_cannot_be_paged(family, reason):
    with pytest.raises(gpurt.errors.NotImplemented, match=reason):
        session(built_folder(family) / "model.onnx", CPU, PAGED)


def with_nodes(path, *nodes, positions=False, **constants):
    """The model with `nodes` after its embedding, from "x" to "y"."""
    model = onnx.load(path)
    graph = model.graph
    at, embedding = next((at, node) for at, node in enumerate(graph.node) if "input_ids" in node.input)
    edited = [
        *graph.node[: at + 1],
        *nodes,
        helper.make_node("Identity", ["y"], embedding.output),
        *graph.node[at + 1 :],
    ]
    embedding.output[0] = "x"
    edited = helper.make_graph(edited, "edited", graph.input, graph.output, graph.initializer)
    edited.initializer.extend(
        numpy_helper.from_array(np.asarray(each), name) for name, each in constants.items()
    )
    if positions:
        edited.input.append(helper.make_tensor_value_info("position_ids", onnx.TensorProto.INT64, ["b", "s"]))
    graph.CopyFrom(edited)
    return model


def node(op_type, inputs="x", output="y", **attributes):
    return helper.make_node(op_type, inputs.split(), [output], **attributes)


def test_position_ids_are_computed_from_the_lengths(tiny):
    angles = np.random.default_rng(0).uniform(0, 6, (32, 8)).astype(np.float32)
    model = with_nodes(
        tiny,
        node("Shape", "input_ids", "shape"),
        node("Gather", "shape one", "length"),
        node("Unsqueeze", "length zero", "lengths"),
        node("Concat", "rest lengths", "target", axis=0),
        node("Reshape", "position_ids target", "positions"),
        node("RotaryEmbedding", "x positions cos sin", domain=MICROSOFT),
        positions=True,
        one=1,
        zero=[0],
        rest=[-1],
        cos=np.cos(angles),
        sin=np.sin(angles),
    )
    check_steps(session(model, CPU, PAGED), session(model, CPU), 1e-4)


@pytest.mark.parametrize(
    ("nodes", "culprit"),
    [
        ([node("CumSum", "x one")], "CumSum"),
        ([node("Softmax", axis=1)], "Softmax"),
        ([node("Softmax", axis=-3)], "Softmax"),
        ([node("LayerNormalization", "x row", axis=1)], "LayerNormalization"),
        ([node("ReduceSum", "x axes", "sum"), node("Add", "x sum")], "ReduceSum"),
        ([node("ReduceSum", output="sum"), node("Add", "x sum")], "ReduceSum"),
        ([node("Add", "x table")], "Add"),
        ([node("MatMul", "table x")], "MatMul"),
        ([node("Transpose", perm=[1, 0, 2])], "Transpose"),
        ([node("Shape", output="shape"), node("Reshape", "x shape")], "Shape"),
        ([node("Reshape", "x fixed")], "Reshape"),
        (
            [node("Gather", "x last", "a", axis=1), node("Unsqueeze", "a axes", "b"), node("Add", "x b")],
            "Add",
        ),
        ([node("Gather", "x last", "a", axis=1), node("Unsqueeze", "a axes")], "query"),
        ([node("Cast", "attention_mask", "mask", to=1), node("Mul", "x mask")], "depends on attention_mask"),
        ([node("RotaryEmbedding", "x axes table table", domain=MICROSOFT)], "RotaryEmbedding"),
    ],
)
def test_what_may_mix_tokens_is_declined(tiny, nodes, culprit):
    constants = {"one": 1, "last": -1, "axes": [1], "fixed": [1, -1, 64]}
    constants |= {"row": np.ones(64, np.float32), "table": np.ones((64, 64), np.float32)}
    with pytest.raises(gpurt.errors.NotImplemented, match=f"cannot be applied: .*{culprit}"):
        session(with_nodes(tiny, *nodes, **constants), CPU, PAGED)


@pytest.mark.parametrize(
    ("attribute", "value"), [("causal", 0), ("smooth_softmax", 1), ("k_norm_epsilon", 0.5)]
)
def test_attention_that_has_no_paged_form_is_declined(tiny, attribute, value):
    model = onnx.load(tiny)
    attention = next(each for each in model.graph.node if each.op_type == "GroupQueryAttention")
    attention.attribute.append(helper.make_attribute(attribute, value))
    with pytest.raises(gpurt.errors.NotImplemented, match=f"cannot take the {attribute} of"):
        session(model, CPU, PAGED)


def test_an_optional_rewrite_that_is_declined_changes_nothing(tiny):
    model, tokens = with_nodes(tiny, node("CumSum", "x one"), one=1), np.arange(9)
    ours = session(model, CPU, PAGED | {"session.paged_kv_cache_optional": "1"})
    np.testing.assert_array_equal(whole_logits(ours, tokens), whole_logits(session(model, CPU), tokens))


@pytest.mark.parametrize("size", ["", "0", "-16", "1.5", "1000000"])
def test_a_bad_block_size(tiny, size):
    with pytest.raises(gpurt.InvalidArgument, match="is a block size from 1"):
        session(tiny, CPU, {"session.paged_kv_cache": size})


@pytest.mark.emulated
@pytest.mark.sweep
@pytest.mark.parametrize("precision", ["float16", "int4"])
@pytest.mark.parametrize("batch", [pytest.param(1, marks=pytest.mark.sample), 16])
def test_a_steady_step_costs_no_more_than_an_unpaged_one(tmp_path, record_property, batch, precision):
    architecture = dataclasses.replace(SMOLLM2_135M, layers=2, vocab_size=256)
    path = write_seeded_model(tmp_path, architecture, precision)
    unpaged = Decoder(session(path, CUDA), architecture.head_size, batch, capacity=64, device="cuda")
    paged = PagedDecoder(session(path, CUDA, PAGED), architecture.head_size, batch, blocks_each=4)
    for token in range(5):
        with emulator.measure() as before:
            expected = unpaged.feed([[token]] * batch)
        with emulator.measure() as step:
            logits = paged.feed({sequence: [token] for sequence in range(batch)})
    np.testing.assert_allclose(logits, np.concatenate(expected), rtol=0, atol=0.02)
    assert (step.graph_launches, step.graph_captures, step.module_loads, step.allocations) == (1, 0, 0, 0)
    assert step.kernel_launches <= before.kernel_launches
    assert step.bytes_read <= 1.02 * before.bytes_read
    record_property("kernels", step.kernel_launches)


@pytest.mark.emulated
@pytest.mark.sweep
def test_decoding_sequences_come_and_go_with_no_new_plan(tiny):
    """Batches of 5 to 8 share their GEMVs' bucket of rows."""
    decoder = PagedDecoder(session(tiny, CUDA, PAGED), TINY.head_size, sequences=8, blocks_each=3)
    for batch in (8, 7, 6, 5, 8):
        decoder.feed({sequence: [1] for sequence in range(batch)})
    plans = len(decoder.session.explain().plans)
    for taking_part in ([0, 1, 2, 3, 4, 5], [7, 3, 6, 1, 2], range(8), range(7, 0, -1)):
        with emulator.measure() as step:
            decoder.feed({sequence: [2] for sequence in taking_part})
        assert (step.graph_launches, step.graph_captures, step.module_loads) == (1, 0, 0)
    assert len(decoder.session.explain().plans) == plans
