"""The config keys that cut a decoder's outputs to their last position, and sample from them."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import gpurt
from gpurt import errors
from gpurt.llm import Model, ModelError
from gpurt.llm.packaging import package_source
from gpurt.llm.writer import Architecture, write_seeded_model
from gpurt.prims.notes import NoteKind
from tests import emulator, support
from tests.compiled.conftest import forbid_nvrtc  # noqa: F401
from tests.compiled.support import compiler_for
from tests.llm.checkpoints import END, write_checkpoint
from tests.llm.reference import Reference
from tests.support import CPU, CUDA, note_kinds, present_architecture

LAST, SAMPLED = "session.last_position_outputs", "session.sampled_output"
BOTH = {LAST: "logits", SAMPLED: "logits"}
GREEDY = {"sampling": np.zeros((1, 4))}
TINY = Architecture(layers=2, hidden_size=64, mlp_size=96, heads=4, kv_heads=2, head_size=16, vocab_size=200)
HEAD = """
    g (float[B, S, 4] x, float[S, 4] positions) => (float[B, S, 3] logits, float[B, S, 4] hidden)
    <float[4, 3] w = {1, 2, 3, 4, -5, 6, 7, 8, -9, 1, 0, 2}, float[4] gain = {1, 2, 3, 4}> {
        sum = Add(x, positions)
        hidden = LayerNormalization(sum, gain)
        product = MatMul(hidden, w)
        logits = Tanh(product)
    }"""


def prompt(batch, length, dtype):
    ids = np.random.default_rng(length).integers(TINY.vocab_size, size=(batch, length))
    empty = np.zeros((batch, TINY.kv_heads, 0, TINY.head_size), dtype)
    past = {f"past_key_values.{i}.{kind}": empty for i in range(TINY.layers) for kind in ("key", "value")}
    return {"input_ids": ids, "attention_mask": np.ones_like(ids)} | past


@pytest.mark.parametrize("precision", ["float32", "int4"])
@pytest.mark.parametrize("provider", [CPU, pytest.param(CUDA, marks=pytest.mark.sweep)])
def test_a_decoder_gives_its_last_logits_and_their_token(tmp_path, provider, precision):
    path = write_seeded_model(tmp_path, TINY, precision, device="cpu")
    ours, oracle = support.session(path, provider, BOTH), support.oracle_session(path)
    assert [arg.shape for arg in ours.get_outputs() if "present" not in arg.name] == [
        ["batch_size", 1, 200],
        ["batch_size", 1],
    ]
    for batch, length in [(1, 5), (1, 1), (3, 20), (2, 7), (1, 33)]:
        feeds = prompt(batch, length, np.float32)
        logits, key, tokens = ours.run(["logits", "present.1.key", "next_tokens"], feeds | GREEDY)
        whole, expected_key = oracle.run(["logits", "present.1.key"], feeds)
        support.assert_same([logits, key], [whole[:, -1:], expected_key], atol=1e-4)
        np.testing.assert_array_equal(tokens, whole[:, -1:].argmax(-1))


def test_only_the_last_position_passes_the_last_attention(tmp_path, monkeypatch):
    rows = []
    plan_of = gpurt.runtime.output_routing.make_plan

    def watched(*arguments):
        plan = plan_of(*arguments)
        rows.extend(node.outputs[0].shape[-2] for node in plan.nodes if "matmul" in node.primitive.name)
        return plan

    monkeypatch.setattr("gpurt.runtime.output_routing.make_plan", watched)
    session = support.session(write_seeded_model(tmp_path, TINY, "float32"), CPU, {SAMPLED: "logits"})
    session.run(["next_tokens"], prompt(1, 9, np.float32) | GREEDY)
    assert rows == [9] * 6 + [1] * 5


@pytest.mark.parametrize("provider", [CPU, pytest.param(CUDA, marks=pytest.mark.sweep)])
@pytest.mark.parametrize("cut", ["logits", "hidden", "logits,hidden"])
def test_other_readers_keep_the_whole(provider, cut):
    model, random = support.parse_model(HEAD), np.random.default_rng(0)
    ours, oracle = support.session(model, provider, {LAST: cut}), support.oracle_session(model)
    for batch, length in [(2, 5), (3, 4), (4, 9), (1, 1)]:
        feeds = {"x": random.random((batch, length, 4), np.float32)}
        feeds["positions"] = random.random((length, 4), np.float32)
        for names in (["logits"], ["logits", "hidden"]):
            wholes = zip(names, oracle.run(names, feeds), strict=True)
            expected = [whole[:, -1:] if name in cut else whole for name, whole in wholes]
            support.assert_same(ours.run(names, feeds), expected, atol=1e-4)


def test_a_saved_model_takes_the_keys_again(tmp_path):
    options = gpurt.SessionOptions()
    options.config |= BOTH
    options.optimized_model_filepath = str(tmp_path / "saved.onnx")
    first = gpurt.InferenceSession(support.parse_model(HEAD).SerializeToString(), options, [CPU])
    for config in ({}, BOTH):
        second = support.session(tmp_path / "saved.onnx", CPU, config)
        assert (second.get_inputs(), second.get_outputs()) == (first.get_inputs(), first.get_outputs())


@pytest.mark.parametrize("key", [LAST, SAMPLED])
@pytest.mark.parametrize(
    ("graph", "message"),
    [
        (HEAD.replace("logits", "scores"), "not an output"),
        ("g (float[2, 3] x) => (float[2, 3] logits) { logits = Relu(x) }", "batch, length, features"),
    ],
)
def test_an_unfit_output_is_refused(key, graph, message):
    with pytest.raises(errors.InvalidArgument, match=message):
        support.session(support.parse_model(graph), CPU, {key: "logits"})


def test_names_and_shapes_are_checked():
    with pytest.raises(errors.InvalidArgument, match="uses already"):
        support.session(support.parse_model(HEAD.replace("product", "sampling")), CPU, BOTH)
    session = support.session(support.parse_model(HEAD), CPU, BOTH)
    for length, rows, message in [(0, 1, "no last position"), (1, 3, "sampling settings")]:
        feeds = {"x": np.ones((2, length, 4), np.float32), "positions": np.ones((length, 4), np.float32)}
        with pytest.raises(errors.InvalidArgument, match=message):
            session.run(["next_tokens"], feeds | {"sampling": np.zeros((rows, 4))})


def test_logits_that_overflow_are_a_model_error(checkpoint):
    for shard in checkpoint.glob("*.safetensors"):
        tensors = load_file(shard)
        save_file(
            {name: x * np.nan if name == "model.norm.weight" else x for name, x in tensors.items()}, shard
        )
    with pytest.raises(ModelError, match="not finite"):
        Model(checkpoint, provider=CPU).generate("Hi")


@pytest.mark.emulated
@pytest.mark.parametrize("options", [{}, {"temperature": 0.8, "top_k": 20, "top_p": 0.9}])
def test_a_token_is_one_graph_of_few_kernels(checkpoint, options):
    model = Model(checkpoint, provider=CUDA, speculate=False)
    stream = model.stream("Once upon a time", max_tokens=14, seed=0, **options)
    while len(stream.reply.tokens) < 5:
        next(stream)
    before = model.engine.stats().steps
    with emulator.measure() as measured:
        stream.finish()
    steps = model.engine.stats().steps - before
    assert measured.graph_launches == steps > 0
    assert measured.kernel_launches <= steps * (5 * Reference(checkpoint).config["num_hidden_layers"] + 6)


@pytest.mark.emulated
@pytest.mark.sweep
@pytest.mark.sample
def test_a_compiled_package_samples_without_nvrtc(tmp_path, forbid_nvrtc):  # noqa: F811
    checkpoint = write_checkpoint(tmp_path / "checkpoint", eos_token_id=END)
    gpurt.build_package(package_source(checkpoint), tmp_path / "package", [present_architecture()])
    forbid_nvrtc()
    model = Model(tmp_path / "package")
    replies = model.generate_batch(["Once upon a time", "A"], max_tokens=4, temperature=5, top_k=1)
    assert max(map(Reference(checkpoint).regret, replies)) < 0.02
    extras = {"choices": ["yes"], "logprobs": 2, "repetition_penalty": 1.1}
    assert model.generate("Once upon a time", **extras).text == "yes"
    assert NoteKind.NOT_PRECOMPILED not in note_kinds(model._decoder.session)


@pytest.mark.emulated
@pytest.mark.sweep
def test_a_compiled_model_slices_the_last_token_without_nvrtc(tmp_path, forbid_nvrtc):  # noqa: F811
    source = write_seeded_model(tmp_path, TINY, "float16")
    compiler_for(source).compile_to_file(tmp_path / "out.onnx")
    forbid_nvrtc()
    ours = support.session(tmp_path / "out.onnx", CUDA, BOTH | {"session.disable_model_compile": "1"})
    for batch, length in [(1, 40), (3, 9), (1, 3), (20, 2)]:
        feeds = prompt(batch, length, np.float16)
        logits, tokens = ours.run(["logits", "next_tokens"], feeds | GREEDY)
        (whole,) = support.oracle_session(source).run(["logits"], feeds)
        np.testing.assert_allclose(logits, whole[:, -1:], rtol=0, atol=0.03)
        np.testing.assert_array_equal(tokens, logits.argmax(-1))
