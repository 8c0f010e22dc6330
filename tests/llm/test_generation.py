"""Generation on tiny checkpoints, against a float64 decoder that has no cache."""

from concurrent.futures import ThreadPoolExecutor

import onnx
import pytest

from gpurt.llm import ContextLengthError, Model, ModelError
from gpurt.llm.engine.engine import TOKEN_BUDGET
from gpurt.llm.files import ModelFiles
from gpurt.llm.writer.convert import convert
from tests.llm.checkpoints import byte_tokenizer, edit_json, write_checkpoint, write_tokenizer
from tests.llm.graphs import CPU
from tests.llm.reference import Reference

PROMPT_CHUNK = TOKEN_BUDGET["cpu"]
PROMPT = "Once upon a time"
NEAR_TIE = 1e-4  # float32 may choose either of two tokens this close
NEAR_TIE_16 = 0.02


@pytest.fixture
def model(checkpoint):
    return Model(checkpoint, provider=CPU)


@pytest.fixture
def reference(checkpoint):
    return Reference(checkpoint)


@pytest.fixture
def onnx_folder(checkpoint):
    """The checkpoint as the model builder would leave it."""
    folder = convert(ModelFiles(checkpoint), "float32", "cpu")
    write_tokenizer(folder)
    return folder


def test_defaults_suit_the_provider(checkpoint, reference, conversions, provider):
    model = Model(checkpoint, provider=provider)
    reply = model.generate(PROMPT, max_tokens=8)
    assert (len(reply.tokens), reply.finish_reason) == (8, "max_tokens")
    assert reference.regret(reply) < (NEAR_TIE if provider == CPU else NEAR_TIE_16)
    layout, precision = ("BNSH", "float32") if provider == CPU else ("BNHS", "float16")
    assert (model.provider, model.value_layout) == (provider, layout)
    assert list(conversions.glob(f"*-{precision}"))


@pytest.mark.parametrize("value_layout", [None, "BNSH", "BNHS"])
def test_unequal_prompts_share_a_batch(checkpoint, reference, provider, value_layout, monkeypatch):
    monkeypatch.setattr("gpurt.llm.engine.engine.TOKEN_BUDGET", {"cpu": 8, "cuda": 8})
    model = Model(
        checkpoint,
        provider=provider,
        precision="float16",
        value_layout=value_layout,
        context_length=20,
        max_batch_size=4,
    )
    replies = model.generate_batch(["a", "eighteen letters..", "in between"], max_tokens=5)
    assert [len(reply.tokens) for reply in replies] == [5, 2, 5]
    assert [reply.finish_reason for reply in replies] == ["max_tokens", "context_full", "max_tokens"]
    assert max(map(reference.regret, replies)) < NEAR_TIE_16


@pytest.mark.parametrize("length", [1, 2, PROMPT_CHUNK + 2, 2 * PROMPT_CHUNK + 30])
def test_prompts_of_any_length(model, reference, length):
    reply = model.generate("".join(map(str, range(length)))[:length], max_tokens=6)
    assert len(reply.prompt_tokens) == length
    assert reference.regret(reply) < NEAR_TIE


def test_the_stream_adds_up_to_the_reply(model):
    stream = model.stream(PROMPT, max_tokens=60)
    pieces = list(stream)
    assert len(pieces) > 10 and all(pieces)
    assert "".join(pieces) == stream.reply.text == byte_tokenizer().decode(stream.reply.tokens)


def test_a_seed_repeats_alone_and_in_a_batch(model):
    options = {"max_tokens": 12, "temperature": 0.9, "top_p": 0.9}
    tokens = model.generate(PROMPT, seed=1, **options).tokens
    assert model.generate_batch(["other", PROMPT], seed=1, **options)[1].tokens == tokens
    assert model.generate(PROMPT, seed=2, **options).tokens != tokens


def test_a_stop_string_ends_the_reply_and_is_left_out(model):
    options = {"max_tokens": 80, "temperature": 1.0, "seed": 0}
    text = model.generate(PROMPT, **options).text
    stop = text[20:25]
    reply = model.generate(PROMPT, stop=["never said", stop], **options)
    assert (reply.text, reply.finish_reason) == (text.partition(stop)[0], "stop")
    assert model.generate(PROMPT, stop=text[-3:] + " and more", **options).text == text


def test_an_eos_token_ends_the_reply(checkpoint, model):
    tokens = model.generate(PROMPT, max_tokens=10).tokens
    before = tokens[: tokens.index(tokens[-1])]
    edit_json(checkpoint / "generation_config.json", eos_token_id=[tokens[-1]])
    reply = Model(checkpoint, provider=CPU).generate(PROMPT)
    assert (reply.tokens, reply.finish_reason) == ([*before, tokens[-1]], "eos")
    assert reply.text == byte_tokenizer().decode(before)


def test_a_reply_may_fill_the_models_whole_context(tmp_path):
    folder = write_checkpoint(tmp_path / "model", max_position_embeddings=256)
    model = Model(folder, provider=CPU)
    reply = model.generate("x" * 250)
    assert (len(reply.tokens), reply.finish_reason) == (6, "context_full")
    assert Reference(folder).regret(reply) < NEAR_TIE
    with pytest.raises(ContextLengthError, match=r"256 tokens.*context of 256"):
        model.stream("x" * 256)


@pytest.mark.parametrize(
    ("rope", "limit"),
    [
        ({"type": "yarn", "factor": 4}, 256),
        ({"type": "yarn", "factor": 4, "original_max_position_embeddings": 48}, 192),
        ({"type": "yarn", "factor": None, "original_max_position_embeddings": 16}, 64),
        ({"type": "linear", "factor": 2.5}, 160),
        ({"type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}, 512),
    ],
)
def test_rope_scaling_extends_the_context(tmp_path, rope, limit):
    folder = write_checkpoint(tmp_path / "model", max_position_embeddings=64, rope_scaling=rope)
    assert Model(folder, provider=CPU).context_length == limit


def test_a_long_context_is_not_the_default(tmp_path):
    folder = write_checkpoint(tmp_path / "model", max_position_embeddings=131072)
    assert Model(folder, provider=CPU).context_length == 4096


def test_streams_and_threads_do_not_disturb_each_other(model, reference):
    paused = model.stream(PROMPT, max_tokens=20)
    next(paused)
    with ThreadPoolExecutor(3) as pool:
        replies = list(pool.map(lambda prompt: model.generate(prompt, max_tokens=10), ["a", "bb", "ccc"]))
    assert max(map(reference.regret, [*replies, paused.finish()])) < NEAR_TIE


def test_a_conversation_reuses_its_cache(checkpoint, reference, provider):
    chat = Model(checkpoint, provider=provider).conversation([{"role": "system", "content": "Hm"}])
    first = chat.generate("Hi", max_tokens=4)
    second = chat.generate("And?", max_tokens=4)
    transcript = f"<|start|>system:Hm<|end|><|start|>user:Hi<|end|><|start|>assistant:{first.text}<|end|>"
    transcript += "<|start|>user:And?<|end|><|start|>assistant:"
    assert second.prompt_tokens == byte_tokenizer().encode(transcript).ids
    assert first.reused_tokens == 0 and second.reused_tokens >= len(first.prompt_tokens)
    assert reference.regret(second) < (NEAR_TIE if provider == CPU else NEAR_TIE_16)


def test_a_template_that_rewrites_history_rewinds_the_cache(checkpoint, reference):
    write_tokenizer(checkpoint, chat_template="Only the last: {{ messages[-1].content }}")
    chat = Model(checkpoint, provider=CPU).conversation()
    chat.generate("a long first message", max_tokens=10)
    reply = chat.generate("short", max_tokens=10)
    assert reply.reused_tokens == len("Only the last: ")
    assert reference.regret(reply) < NEAR_TIE


def test_a_conversation_survives_an_abandoned_stream(model, reference):
    chat = model.conversation()
    abandoned = chat.stream("Hi")
    read = next(abandoned) + next(abandoned)
    stream = chat.stream("Go on", max_tokens=10)
    next(stream)
    assert list(abandoned) == []
    assert reference.regret(stream.finish()) < NEAR_TIE
    assert [message["content"] for message in chat.messages] == ["Hi", read, "Go on", stream.reply.text]


def test_a_turn_that_does_not_fit_changes_nothing(checkpoint, reference):
    chat = Model(checkpoint, provider=CPU, context_length=80).conversation()
    chat.generate("Hi", max_tokens=4)
    before = chat.messages
    with pytest.raises(ContextLengthError):
        chat.stream("x" * 80)
    assert chat.messages == before
    assert reference.regret(chat.generate("So", max_tokens=4)) < NEAR_TIE


def test_an_onnx_folder_runs_as_it_is(onnx_folder, reference):
    assert reference.regret(Model(onnx_folder, provider=CPU).generate(PROMPT, max_tokens=8)) < NEAR_TIE
    with pytest.raises(ValueError, match="precision cannot be chosen"):
        Model(onnx_folder, provider=CPU, precision="int4")


def test_a_graph_that_takes_positions_gets_them(onnx_folder, reference):
    model = onnx.load(onnx_folder / "model.onnx", load_external_data=False)
    model.graph.input.append(onnx.helper.make_tensor_value_info("position_ids", onnx.TensorProto.INT64, "bs"))
    for node in model.graph.node:
        if node.op_type == "GroupQueryAttention":
            node.input.append("position_ids")
    onnx.save(model, onnx_folder / "model.onnx")
    replies = Model(onnx_folder, provider=CPU).generate_batch([PROMPT, "ab"], max_tokens=8)
    assert max(map(reference.regret, replies)) < NEAR_TIE


def test_a_graph_without_a_shared_cache_is_refused(onnx_folder):
    edit_json(onnx_folder / "genai_config.json", search={"past_present_share_buffer": False})
    with pytest.raises(ModelError, match="update in place"):
        Model(onnx_folder, provider=CPU, value_layout="BNSH")


def test_bad_requests_are_refused_and_the_model_still_works(model, reference):
    for prompt, options, cause in [
        ("", {}, "empty"),
        ([], {}, "empty"),
        ([{"role": "user", "content": ""}], {}, "empty"),
        ([{"role": "user"}], {}, "'role' and 'content'"),
        (["one", "two"], {}, "'role' and 'content'"),
        ("\udcff", {}, "not valid Unicode"),
        (PROMPT, {"max_tokens": 0}, "max_tokens"),
        (PROMPT, {"max_tokens": 2.5}, "max_tokens"),
        (PROMPT, {"temperature": float("nan")}, "temperature"),
        (PROMPT, {"top_p": 0}, "top_p"),
        (PROMPT, {"seed": -1}, "seed"),
        (PROMPT, {"top_k": 0}, "top_k"),
        (PROMPT, {"top_q": 0.5}, "no reply option 'top_q'; the options are max_tokens"),
        (PROMPT, {"temperature": "1"}, "temperature"),
        (PROMPT, {"stop": iter("a")}, "stop must be"),
        ({"role": "user", "content": "Hi"}, {}, "a list of chat messages"),
        (PROMPT, {"stop": ""}, "stop strings"),
    ]:
        with pytest.raises(ValueError, match=cause):
            model.stream(prompt, **options)
    assert reference.regret(model.generate(PROMPT, max_tokens=3)) < NEAR_TIE


@pytest.mark.parametrize(
    "arguments",
    [{"precision": "int8"}, {"provider": "gpu"}, {"value_layout": "bnhs"}, {"context_length": 2049}],
    ids=str,
)
def test_bad_arguments_are_named(checkpoint, arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        Model(checkpoint, **{"provider": CPU} | arguments)
