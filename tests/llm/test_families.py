"""The model builder's graphs for several families, against onnxruntime and transformers."""

import functools
import shutil

import numpy as np
import pytest

import gpurt
from gpurt.llm import Model, ModelError
from gpurt.llm.engine.carried import carried_tensors
from gpurt.llm.files import JsonConfig
from gpurt.llm.packaging import package_source
from tests.llm.families import FAMILIES, SHORT_CONTEXT, built_folder, seeded_model
from tests.support import CPU, assert_same, oracle_session, session

pytestmark = pytest.mark.oracles

CASES = {name: name for name in FAMILIES} | {"qwen3.5": pytest.param("qwen3.5", marks=pytest.mark.sample)}
each_family = pytest.mark.parametrize("family", CASES.values())
NEAR_TIE = 1e-3  # float32 may choose either of two tokens this close
NEAR_TIE_16 = 0.05
PROMPTS = ["a", "A prompt of 28 tokens, then.", "This one is past the short context already.", "ab"]


@functools.cache
def reference(family):
    return seeded_model(family)


def expected_logits(family, ids):
    """For the token after `ids`, with no cache."""
    import torch

    return reference(family)(input_ids=torch.tensor([ids]), use_cache=False).logits[0, -1].numpy()


def regret(family, reply):
    """The most by which a token of the reply trails transformers' best one."""
    rows = (expected_logits(family, reply.prompt_tokens + reply.tokens[:n]) for n in range(len(reply.tokens)))
    return max(row.max() - row[token] for row, token in zip(rows, reply.tokens, strict=True))


def token_feeds(oracle, batch, start, stop):
    feeds = {
        "input_ids": np.random.default_rng(stop).integers(0, 256, (batch, stop - start)),
        "attention_mask": np.ones((batch, stop), np.int64),
    }
    for arg in oracle.get_inputs():
        if arg.name == "position_ids":
            positions = np.tile(np.arange(start, stop), (batch, 1))
            feeds[arg.name] = (
                np.stack([positions, positions // 2, positions % 3]) if arg.shape[0] == 3 else positions
            )
    return feeds


def assert_logprobs_agree(family, reply):
    """The 20 likeliest tokens at each step, against transformers."""
    for step, logprobs in enumerate(reply.logprobs):
        logits = expected_logits(family, reply.prompt_tokens + reply.tokens[:step]).astype(np.float64)
        tokens, values = zip(*logprobs.top, strict=True)
        expected = logits - np.logaddexp.reduce(logits)
        np.testing.assert_allclose(values, expected[list(tokens)], atol=2e-4)
        np.testing.assert_allclose(values, np.sort(expected)[:-21:-1], atol=2e-4)


def assert_agrees_with_onnxruntime(folder, provider):
    """Over prompts, later chunks and single tokens, in one session."""
    ours, oracle = session(folder / "model.onnx", provider), oracle_session(folder / "model.onnx")
    decoder = JsonConfig.read(folder / "genai_config.json").section("model").section("decoder")
    carried = carried_tensors(ours.get_inputs(), decoder, "BNSH")
    sliding = {arg.name for arg in ours.get_inputs() if "past_sliding_length" in arg.shape}
    names = ["logits", *(tensor.present for tensor in carried)]
    for batch, ends in [(1, [5, 6, 20, 21]), (2, [SHORT_CONTEXT - 1, SHORT_CONTEXT, SHORT_CONTEXT + 1])]:
        past = {
            tensor.past: np.zeros(tensor.shape(batch, 11 if tensor.past in sliding else 0), tensor.dtype)
            for tensor in carried
        }
        for start, stop in zip([0, *ends], ends, strict=False):
            feeds = token_feeds(oracle, batch, start, stop) | past
            got, expected = ours.run(names, feeds), oracle.run(names, feeds)
            past = dict(zip(past, expected[1:], strict=True))
            # A sliding cache's spare rows are unspecified.
            compared = [index for index, name in enumerate(["", *past]) if name not in sliding]
            assert_same([got[i] for i in compared], [expected[i] for i in compared], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("family", [case for name, case in CASES.items() if name != "gemma4-moe"])
def test_graphs_agree_with_onnxruntime(family, provider):
    """Its CPU provider lacks the activation of Gemma 4's experts, which leaves those to transformers."""
    assert_agrees_with_onnxruntime(built_folder(family), provider)


@pytest.mark.parametrize("family", ["gemma3", "lfm2", "phi4-mini", "qwen3.5", "qwen3.5-moe"])
def test_int4_graphs_agree_with_onnxruntime(family, provider):
    """By default onnxruntime would round the activations to 8 bits."""
    assert_agrees_with_onnxruntime(built_folder(family, "int4", accuracy_level=1), provider)


@each_family
def test_logits_of_a_batch_agree_with_transformers(family, monkeypatch):
    """Requests start from one token, cross the short context, come in chunks, leave early and join late."""
    monkeypatch.setattr("gpurt.llm.engine.engine.TOKEN_BUDGET", {"cpu": 12})
    model = Model(built_folder(family), provider=CPU, max_batch_size=4)
    lengths = [14, 8, 3, 9, 6, 5]
    requests = [
        model.prepare(prompt, max_tokens=length, logprobs=20, temperature=2, seed=length, ignore_eos=True)
        for prompt, length in zip([*PROMPTS, "c", PROMPTS[1]], lengths, strict=True)
    ]
    for request in requests:
        model.engine.submit(request, lambda update: None)
    while model.engine.step():
        pass
    assert [len(request.reply.logprobs) for request in requests] == lengths
    for request in requests:
        assert_logprobs_agree(family, request.reply)


@each_family
def test_greedy_replies_of_the_cuda_build(family, provider):
    model = Model(built_folder(family, "fp16", "cuda"), provider=provider, context_length=SHORT_CONTEXT + 3)
    replies = model.generate_batch(PROMPTS[:2], max_tokens=9)
    assert [len(reply.tokens) for reply in replies] == [9, 7]
    assert max(regret(family, reply) for reply in replies) < NEAR_TIE_16


@pytest.mark.parametrize(
    ("precision", "options", "tolerance"),
    [("fp16", {"linear_attn_op": "gated_delta_net"}, NEAR_TIE_16), ("bf16", {}, 8 * NEAR_TIE_16)],
)
def test_other_builds_of_qwen(provider, precision, options, tolerance):
    model = Model(built_folder("qwen3.5", precision, "cuda", **options), provider=provider)
    assert (
        max(regret("qwen3.5", reply) for reply in model.generate_batch(PROMPTS[:2], max_tokens=6)) < tolerance
    )


@pytest.mark.parametrize("family", ["gemma3", "lfm2", "phi4-mini", "qwen3.5"])
def test_a_cache_is_reused_only_as_far_as_it_is_right(tmp_path, family):
    """Under this template a turn's text is its whole prompt, so it may continue the last or rewind it."""
    folder = shutil.copytree(built_folder(family), tmp_path / "model")
    (folder / "chat_template.jinja").write_text("{{ messages[-1].content }}")
    chat, text = Model(folder, provider=CPU).conversation(), PROMPTS[2]
    prompts = [text[:10], text[:25], text[:20], text[:40], text[:37] + "12", text[:5]]
    reusable = {"gemma3": [0, 10, 19, 20, 37, 4], "phi4-mini": [0, 10, 19, 0, 37, 0]}
    for prompt, count in zip(prompts, reusable.get(family, [0, 10, 0, 20, 0, 0]), strict=True):
        reply = chat.generate(prompt, max_tokens=1, logprobs=20)
        assert reply.reused_tokens == count
        assert_logprobs_agree(family, reply)


@pytest.mark.parametrize(
    ("family", "options"),
    [("phi4", {}), ("phi4", {"prune_lm_head": "true"}), ("gemma2", {})],
    ids=["plain", "pruned head", "sliding window"],
)
def test_the_builders_paged_graphs_generate(family, options, provider):
    folder = built_folder(family, "fp16", "cuda", use_paged_attention="true", **options)
    replies = Model(folder, provider=provider).generate_batch(PROMPTS, max_tokens=6)
    assert max(regret(family, reply) for reply in replies) < NEAR_TIE_16


@pytest.mark.sample
def test_a_conversation_starts_again_after_a_run_that_failed_late(monkeypatch):
    chat = Model(built_folder("qwen3.5"), provider=CPU).conversation()
    first = chat.generate("Hi", max_tokens=1)
    assert chat.generate("And?", max_tokens=1).reused_tokens == len(first.prompt_tokens)
    run = gpurt.InferenceSession.run_with_iobinding

    def interrupted(*arguments):
        run(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(gpurt.InferenceSession, "run_with_iobinding", interrupted)
        chat.generate("So?")
    reply = chat.generate("Well?", max_tokens=6)
    assert reply.reused_tokens == 0
    assert regret("qwen3.5", reply) < NEAR_TIE


@pytest.mark.parametrize("family", ["phi4-mini", "qwen3.5"])
def test_a_package_generates_as_its_source_does(tmp_path, family):
    gpurt.build_package(package_source(built_folder(family), device="cpu"), tmp_path / "package")
    reply = Model(tmp_path / "package", provider=CPU).generate(PROMPTS[1], max_tokens=9)
    assert regret(family, reply) < NEAR_TIE


@pytest.mark.parametrize(
    ("options", "message"),
    [({"state_window": 2}, "without state_window"), ({"exclude_embeds": "true"}, "inputs_embeds")],
)
def test_builds_that_generation_cannot_drive_are_refused(options, message):
    with pytest.raises(ModelError, match=message):
        Model(built_folder("qwen3.5", **options), provider=CPU)
