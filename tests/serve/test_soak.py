"""10,000 requests, a tenth of them malformed or dropped."""

import collections
import json
import random
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.serve.process import CONTEXT, ENDLESS, serving, write_tiny_model
from tests.serve.test_bad_requests import BAD_CHATS, post

pytestmark = pytest.mark.sweep

ROUNDS, ROUND_SIZE, CLIENTS = 10, 1000, 16


def send(server, number):
    """Sends the request that `number` stands for, checks its answer, and returns its kind."""
    draw = random.Random(number)
    # New prompts, but of few words: the tokenizer's cache of words would fill all through the run.
    text = draw.randbytes(draw.randrange(1, 30)).hex(" ")
    messages = [{"role": "user", "content": text}]
    if number % 20 == 0:
        body = json.dumps({"messages": messages} | draw.choice(BAD_CHATS)[0])
        assert post(server, "/v1/chat/completions", draw.choice([body, body[:-1]])).status_code == 400
        return "malformed"
    if number % 20 == 10:  # in the body, before the first token, or after it
        moment = draw.randrange(3)
        with server.post_without_reading(
            ENDLESS | {"stream": moment == 2 or draw.random() < 0.5}, missing_bytes=moment == 0
        ) as connection:
            if moment == 2:
                assert connection.recv(12) == b"HTTP/1.1 200"
        return "dropped"
    if number % 20 == 1:
        pattern = f"{text[:2]}|no"
        assert server.chat(messages, extra_body={"guided_regex": pattern}).choices[0].message.content in (
            text[:2],
            "no",
        )
        return "answered"
    params = {
        "max_tokens": draw.randint(1, 8),
        "n": draw.choice([1, 1, 1, 2]),
        "extra_body": {"ignore_eos": True},
    }
    params |= {"stream": True, "stream_options": {"include_usage": True}} if number % 2 else {}
    reply = server.chat(messages, **params) if number % 3 else server.complete(text, logprobs=2, **params)
    usage = (list(reply)[-1] if number % 2 else reply).usage
    assert usage.completion_tokens == params["max_tokens"] * params["n"]
    return "answered"


def test_memory_stays_level_and_every_good_request_is_answered(tmp_path, record_property):
    flags = [f"--context-length={CONTEXT}", "--kv-cache-bytes=20000000"]
    kinds, megabytes = collections.Counter(), []
    with serving(write_tiny_model(tmp_path / "tiny"), *flags) as server, ThreadPoolExecutor(CLIENTS) as pool:
        for start in range(0, ROUNDS * ROUND_SIZE, ROUND_SIZE):
            kinds.update(pool.map(lambda number: send(server, number), range(start, start + ROUND_SIZE)))
            metrics = server.wait_until_idle()
            megabytes.append(psutil.Process(server.process.pid).memory_info().rss / 1e6)
    for count in (1, 3, 5, 7, 10):
        record_property(f"MB after {count * ROUND_SIZE}", megabytes[count - 1])
    assert kinds == {"answered": 9000, "malformed": 500, "dropped": 500}
    assert [metrics[f"responses_total/{status}"] for status in (200, 400, 499)] == [9000, 500, 500]
    assert megabytes[-1] - megabytes[4] < 5  # 1 kB a request, once the caches have filled
