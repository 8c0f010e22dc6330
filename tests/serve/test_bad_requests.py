"""A bad request gets a 4xx status and OpenAI's error form, which names the cause."""

import asyncio
import json
import socket
from unittest.mock import Mock

import openai
import pytest

from gpurt.llm import TokenLogprobs, Update
from gpurt.serve.dispatcher import Generation
from gpurt.serve.errors import ApiError
from tests.serve.process import CONTEXT, HELLO
from tests.serve.scripted import CLOCK, WEATHER


def schema_format(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}}


BAD_CHATS = [
    ({"messages": []}, "messages"),
    ({"messages": [{"role": "king", "content": "a"}]}, "messages.0.role"),
    ({"messages": [{"role": "user", "content": 5}]}, "messages.0.content"),
    ({"messages": [{"role": "user", "content": "\ud800"}]}, "not valid JSON"),
    ({"messages": [{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{"}}]}]},
     "messages.0.tool_calls.0.function.arguments"),
    ({"temperature": -1}, "temperature"),
    ({"temperature": "1"}, "temperature"),
    ({"max_tokens": 0}, "max_tokens"),
    ({"max_tokens": 10**30}, "max_tokens"),
    ({"n": 129}, "n: "),
    ({"top_logprobs": 2}, "needs logprobs"),
    ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
    ({"logit_bias": {"a": 1}}, "logit_bias"),
    ({"logit_bias": {"99999": 1}}, "99999"),
    ({"stop": ["a"] * 17}, "stop: List should have at most 16"),
    ({"stop": ""}, "stop: String should have at least 1"),
    ({"tool_choice": {"type": "function"}}, "tool_choice.function: Field required"),
    ({"tool_choice": "any"}, "tool_choice: Input should be 'none'"),
    ({"stream_options": 1}, "stream_options: Input should be an object"),
    ({"store": True}, "store"),
    ({"web_search_options": {}}, "web_search_options is not supported"),
    ({"stream_options": {"colour": 1}}, "stream_options.colour is not supported"),
    ({"tools": [WEATHER]}, "template takes no tools"),
    ({"tools": [WEATHER, WEATHER]}, "same name"),
    ({"tools": [WEATHER], "tool_choice": CLOCK}, "not in tools"),
    ({"tool_choice": "required"}, "not in tools"),
    ({"tools": [{"type": "function", "function": {"name": "f", "parameters": {"required": 1}}}]}, "object"),
    ({"response_format": {"type": "json_schema"}}, "go together"),
    (schema_format({"type": "colour"}), "enforced: failed to compile JSON schema: Invalid type: colour"),
    (schema_format({"enum": ["a" * 300_000]}), "limit is 131072"),
    ({"guided_regex": "(", "stream": True}, "regex"),
    ({"guided_regex": "a", "ignore_eos": True}, "ignore_eos"),
    ({"guided_choice": []}, "empty"),
    ({"guided_regex": "a", "guided_choice": ["a"]}, "only one"),
    ({"chat_template_kwargs": {"messages": []}}, "messages"),
]  # fmt: skip
BAD_COMPLETIONS = [
    ({"prompt": None}, "prompt"),
    ({"prompt": ""}, "empty"),
    ({"prompt": []}, "prompt: List should have at least 1"),
    ({"prompt": [[]]}, "prompt.0: List should have at least 1"),
    ({"prompt": [1, "a"]}, "prompt.1: Input should be a valid integer"),
    ({"prompt": ["a", 1]}, "prompt.1: Input should be a valid string"),
    ({"prompt": ["a", ""]}, "empty"),
    ({"prompt": [264]}, "264"),
    ({"prompt": [-1]}, "-1"),
    ({"prompt": [2**70]}, "token ids"),
    ({"prompt": ["a"] * 65, "n": 2}, "130 choices"),
    ({"suffix": "a"}, "suffix is not supported"),
    ({"best_of": 2}, "best_of"),
    ({"echo": True, "logprobs": 1}, "echo"),
]


def assert_error(response, status, words):
    error = response.json()["error"]
    assert (response.status_code, set(error)) == (status, {"message", "type", "param", "code"})
    assert words in error["message"]


def post(server, path, content):
    return server.http.post(path, content=content, headers={"Content-Type": "application/json"})


@pytest.mark.parametrize(("change", "words"), BAD_CHATS)
def test_a_bad_chat(server, change, words):
    assert_error(post(server, "/v1/chat/completions", json.dumps({"messages": HELLO} | change)), 400, words)


@pytest.mark.parametrize(("change", "words"), BAD_COMPLETIONS)
def test_a_bad_completion(server, change, words):
    assert_error(post(server, "/v1/completions", json.dumps({"prompt": "a"} | change)), 400, words)


def test_a_request_cannot_fill_the_memory_with_logprobs(monkeypatch):
    monkeypatch.setattr("gpurt.serve.dispatcher.MAX_LOGPROBS_KEPT", 5)
    generation, choice = Generation(), Mock(finish_reason=None)
    generation.is_streamed = True
    update = Update(None, "a", [1], [TokenLogprobs(1, -1.0, [(1, -1.0), (2, -2.0)])], None, None)
    generation.add(choice, update)
    asyncio.run(generation.wait())
    generation.add(choice, update)
    with pytest.raises(ApiError, match="more than 5 log-probabilities"):
        asyncio.run(generation.wait())


def test_a_bad_body_or_route(server):
    for body in (b"", b"{", b"\xff", b"[" * 100_000, b'{"prompt": "a", "top_p": NaN}'):
        assert_error(post(server, "/v1/completions", body), 400, "not valid JSON")
    assert_error(post(server, "/v1/completions", b"[]"), 400, "the request")
    assert_error(post(server, "/v1/completions", iter([b" " * 2**20] * 3)), 413, "2097152 bytes")
    assert_error(post(server, "/v1/embeddings", b"{}"), 404, "Not Found")
    assert_error(server.http.get("/v1/completions"), 405, "Not Allowed")


def test_the_client_raises_its_own_errors(server):
    with pytest.raises(openai.NotFoundError) as caught:
        server.chat(model="other")
    assert (caught.value.code, caught.value.param) == ("model_not_found", "model")
    with pytest.raises(openai.NotFoundError):
        server.client.models.retrieve("an/other")
    with pytest.raises(openai.BadRequestError) as caught:
        server.complete("a" * CONTEXT, stream=True)
    assert caught.value.code == "context_length_exceeded"


def test_no_url_is_fetched(server):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/a"
        with pytest.raises(openai.BadRequestError, match="only parts of type text"):
            server.chat([{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}])
        with pytest.raises(openai.BadRequestError, match="does not fetch"):
            server.chat(**schema_format({"$ref": url}))
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_a_web_page_cannot_use_a_server_with_no_key(server):
    body = {"prompt": "a", "max_tokens": 1}
    for headers in ({}, {"Content-Type": "text/plain"}):  # what a page may send without asking
        assert_error(
            server.http.post("/v1/completions", content=json.dumps(body), headers=headers), 415, "Type"
        )
    asking = {"Origin": "https://page.example", "Access-Control-Request-Method": "POST"}
    assert "access-control-allow-origin" not in server.http.options("/v1/completions", headers=asking).headers
    for host in ("page.example", "127.0.0.1.page.example:80", "["):
        assert_error(server.http.post("/v1/completions", json=body, headers={"Host": host}), 403, "API key")
    for host in ("localhost:1", "[::1]:1", "LLM.example"):
        assert server.http.post("/v1/completions", json=body, headers={"Host": host}).status_code == 200
