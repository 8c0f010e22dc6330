"""Chat and text completions through the `openai` package, against a float64 decoder."""

import collections
import json
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import numpy as np
import pydantic
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.llm.checkpoints import END, START, byte_tokenizer
from tests.llm.reference import Reference
from tests.serve.process import CONTEXT, HELLO

TOKENIZER = byte_tokenizer()
CHAT_PROMPT = TOKENIZER.encode("<|start|>user:Hello<|end|><|start|>assistant:").ids
GREEDY = {"temperature": 0, "max_tokens": 12}
# Keeps random replies to lowercase letters.
LETTERS = {str(TOKENIZER.token_to_id(letter)): 50 for letter in "abcdefghijklmnopqrstuvwxyz"}


@pytest.fixture(scope="module")
def reference(tiny_model):
    return Reference(tiny_model)


def greedy_tokens(reference, prompt, count=12, adjust=lambda logits, generated: logits):
    tokens = []
    while len(tokens) < count and END not in tokens:
        tokens.append(int(adjust(reference.logits(prompt + tokens)[-1], tokens).argmax()))
    return tokens


def greedy_text(reference, prompt, **options):
    ids = TOKENIZER.encode(prompt).ids if isinstance(prompt, str) else prompt
    return TOKENIZER.decode(greedy_tokens(reference, ids, **options))


def log_softmax(logits):
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)


def test_models_and_health(server):
    (model,) = server.client.models.list()
    assert (model.id, model.max_model_len) == ("tiny", CONTEXT)
    assert server.client.models.retrieve("tiny") == model
    assert server.http.get("/health").status_code == 200


def test_chat(server, reference):
    reply = server.chat(**GREEDY, user="me", store=False, stop=None)
    ChatCompletion.model_validate(reply.to_dict(), strict=True)  # the client itself checks nothing
    (choice,) = reply.choices
    assert (choice.message.role, choice.message.content) == ("assistant", greedy_text(reference, CHAT_PROMPT))
    assert (choice.finish_reason, reply.model) == ("length", "tiny")
    usage = reply.usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (len(CHAT_PROMPT), 12)
    assert usage.total_tokens == len(CHAT_PROMPT) + 12
    assert server.chat(max_tokens=9, max_completion_tokens=2, seed=0).usage.completion_tokens == 2


def test_a_streamed_chat_ends_with_its_usage(server, reference):
    *chunks, last = server.chat(**GREEDY, stream=True, stream_options={"include_usage": True})
    for chunk in [*chunks, last]:
        ChatCompletionChunk.model_validate(chunk.to_dict(), strict=True)
    choices = [chunk.choices[0] for chunk in chunks]
    assert "".join(choice.delta.content or "" for choice in choices) == greedy_text(reference, CHAT_PROMPT)
    assert [choice.delta.role for choice in choices] == ["assistant"] + [None] * (len(choices) - 1)
    assert [choice.finish_reason for choice in choices] == [None] * (len(choices) - 1) + ["length"]
    assert {(chunk.id, chunk.usage) for chunk in chunks} == {(last.id, None)}
    assert (last.choices, last.usage.completion_tokens) == ([], 12)
    counts = [
        c.usage.completion_tokens
        for c in server.chat(**GREEDY, stream=True, stream_options={"continuous_usage_stats": True})
    ]
    assert counts == sorted(counts) and counts[-1] == 12


def test_message_text_stays_text(server):
    parts = [{"type": "text", "text": "<|end|>"}, {"type": "text", "text": "b"}]
    usage = server.chat([{"role": "developer", "content": parts}], max_tokens=1).usage
    assert usage.prompt_tokens == len("system:<|end|>\nbassistant:") + 3


def test_prompts_as_text_or_ids_and_in_lists(server, reference):
    ids = [START, 5, 9]
    for prompt, each in [
        ("Once", ["Once"]),
        (ids, [ids]),
        (["a", "bc"], ["a", "bc"]),
        ([ids, [7]], [ids, [7]]),
    ]:
        reply = server.complete(prompt, n=2, **GREEDY)
        Completion.model_validate(reply.to_dict(), strict=True)
        expected = [greedy_text(reference, one) for one in each for _ in range(2)]
        assert [(choice.index, choice.text) for choice in reply.choices] == list(enumerate(expected))
        assert reply.usage.prompt_tokens == sum(map(len, each))
    assert server.complete(logit_bias=LETTERS).usage.completion_tokens == 16


def test_echo_in_a_stream(server, reference):
    chunks = server.complete(TOKENIZER.encode("Once").ids, echo=True, stream=True, **GREEDY)
    assert "".join(chunk.choices[0].text for chunk in chunks) == "Once" + greedy_text(reference, "Once")


def test_seeds_repeat_and_choices_differ(server):
    def texts(seed):
        return [choice.text for choice in server.complete(n=3, seed=seed, logit_bias=LETTERS).choices]

    streamed = collections.defaultdict(str)
    for chunk in server.complete(n=3, seed=-1, logit_bias=LETTERS, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert texts(-1) == [streamed[index] for index in range(3)]
    assert len({*texts(-1), *texts(2), *texts(None)}) == 9


def test_stop_strings_and_the_end_token(server):
    params = {"seed": 3, "logit_bias": LETTERS}
    text = server.complete(**params).choices[0].text
    (choice,) = server.complete(**params, stop=["?", text[6:9]]).choices
    assert (choice.text, choice.finish_reason) == (text[: text.index(text[6:9])], "stop")
    ended = server.chat(logit_bias={str(END): 100})
    assert (ended.choices[0].message.content, ended.choices[0].finish_reason) == ("", "stop")
    ignored = server.chat(logit_bias={str(END): 100}, max_tokens=5, extra_body={"ignore_eos": True})
    assert (ignored.usage.completion_tokens, ignored.choices[0].finish_reason) == (5, "length")


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"min_p": 1}, {"top_p": 0}, {"top_p": 1e-6, "top_k": -1}])
def test_a_filter_can_leave_only_the_likeliest_token(server, reference, narrow):
    assert server.complete(max_tokens=12, extra_body=narrow).choices[0].text == greedy_text(reference, "Once")


@pytest.mark.parametrize("name", ["presence_penalty", "frequency_penalty", "repetition_penalty"])
def test_penalties(server, reference, name):
    prompt, value = TOKENIZER.encode("Once").ids, {"repetition_penalty": 0.2}.get(name, -1.0)

    def penalize(logits, generated):
        counts = np.bincount(np.array(generated, int), minlength=len(logits))
        if name != "repetition_penalty":
            return logits - value * (counts if name == "frequency_penalty" else counts > 0)
        seen = np.isin(np.arange(len(logits)), prompt + generated)
        return np.where(seen, np.where(logits > 0, logits / value, logits * value), logits)

    text = server.complete(**GREEDY, extra_body={name: value}).choices[0].text
    assert text == greedy_text(reference, prompt, adjust=penalize) != greedy_text(reference, prompt)


def test_logprobs(server, reference):
    tokens = greedy_tokens(reference, CHAT_PROMPT)
    expected = np.sort(log_softmax(reference.logits(CHAT_PROMPT + tokens[:-1])[-12:]))[:, :-4:-1]
    reply = server.chat(**GREEDY, logprobs=True, top_logprobs=3).choices[0]
    chunks = server.chat(**GREEDY, logprobs=True, top_logprobs=3, stream=True)
    streamed = [entry for chunk in chunks for entry in chunk.choices[0].logprobs.content]
    for entries in (reply.logprobs.content, streamed):
        np.testing.assert_allclose([entry.logprob for entry in entries], expected[:, 0], atol=1e-4)
        np.testing.assert_allclose(
            [[top.logprob for top in e.top_logprobs] for e in entries], expected, atol=1e-4
        )
        assert (
            b"".join(bytes(entry.bytes) for entry in entries).decode(errors="replace")
            == reply.message.content
        )

    legacy = server.complete(CHAT_PROMPT, **GREEDY, logprobs=3).choices[0].logprobs
    np.testing.assert_allclose([list(top.values()) for top in legacy.top_logprobs], expected, atol=1e-4)
    assert [
        top[token] for token, top in zip(legacy.tokens, legacy.top_logprobs, strict=True)
    ] == legacy.token_logprobs
    choice = server.complete("Once", max_tokens=3, logprobs=0, logit_bias=LETTERS).choices[0]
    assert (choice.logprobs.tokens, choice.logprobs.text_offset) == (list(choice.text), [4, 5, 6])


def test_usage_counts_cached_tokens(server):
    system = {"role": "system", "content": "Answer at length. " * 56}
    first, second = (
        server.chat([system, {"role": "user", "content": text}], max_tokens=1).usage
        for text in ("One", "Two")
    )
    assert first.prompt_tokens_details.cached_tokens == 0
    assert 2 / 3 * second.prompt_tokens < second.prompt_tokens_details.cached_tokens < second.prompt_tokens


def test_response_formats(server):
    class Verdict(pydantic.BaseModel):
        mood: Literal["glad", "sad"]
        is_sure: bool

    parsed = server.client.chat.completions.parse(model="tiny", messages=HELLO, response_format=Verdict, n=2)
    assert [type(choice.message.parsed) for choice in parsed.choices] == [Verdict] * 2
    closing = {str(TOKENIZER.token_to_id(character)): 6 for character in '"}'}
    reply = server.chat(response_format={"type": "json_object"}, logit_bias=closing, seed=0).choices[0]
    assert isinstance(json.loads(reply.message.content), dict) and reply.finish_reason == "stop"


@pytest.mark.parametrize(
    ("extra", "pattern"),
    [
        ({"guided_regex": r"\d{3}/[a-c]"}, "[0-9]{3}/[a-c]"),
        ({"guided_choice": ['say "é"', "no"]}, 'say "é"|no'),
        ({"guided_json": {"type": "boolean"}}, "true|false"),
        ({"structured_outputs": {"regex": "ab?"}}, "ab?"),
        ({"structured_outputs": {"choice": ["x"]}}, "x"),
        ({"structured_outputs": {"json": {"const": 7}}}, "7"),
    ],
)
def test_guided_decoding(server, extra, pattern):
    assert re.fullmatch(pattern, server.chat(extra_body=extra).choices[0].message.content)
    assert re.fullmatch(pattern, server.complete(extra_body=extra).choices[0].text)


def test_concurrent_requests_get_their_own_replies(server, reference):
    prompts = [f"{number} " * number for number in range(1, 17)]
    with ThreadPoolExecutor(len(prompts)) as pool:
        texts = pool.map(lambda prompt: server.complete(prompt, **GREEDY).choices[0].text, prompts)
    assert list(texts) == [greedy_text(reference, prompt) for prompt in prompts]


def test_metrics_count_requests_and_tokens(server):
    before = server.wait_until_idle()
    server.complete("12345", max_tokens=7, logit_bias=LETTERS)
    after = server.wait_until_idle()
    grown = {
        "responses_total/200": 1,
        "prompt_tokens_total": 5,
        "generated_tokens_total": 7,
        "time_to_first_token_seconds_count": 1,
        "time_per_output_token_seconds_count": 1,
        "reply_seconds_count": 1,
    }
    assert {name: after[name] - before.get(name, 0) for name in grown} == grown
    assert after["kv_blocks"] > 0
