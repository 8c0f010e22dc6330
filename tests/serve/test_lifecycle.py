"""Clients that leave or stall, a full queue, the API key and shutdown."""

import signal
import socket
from unittest import mock

import numpy as np
import openai
import psutil
import pytest
from starlette.testclient import TestClient

from gpurt.cli import main
from gpurt.llm import Model
from gpurt.serve import create_app
from gpurt.serve.dispatcher import Dispatcher
from tests.llm.checkpoints import CONFIG, seeded_tensors, write_checkpoint
from tests.serve.process import CONTEXT, ENDLESS, serving, write_tiny_model
from tests.support import CPU, CUDA, move_caches


@pytest.fixture
def model(tmp_path):
    return write_tiny_model(tmp_path / "tiny")


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_blocks(server, stream):
    before = server.wait_until_idle()
    with server.post_without_reading(ENDLESS | {"n": 2, "stream": stream}):
        assert server.wait_for(replies_running=2)["kv_blocks_used"] > 0
    after = server.wait_until_idle()
    assert after["generated_tokens_total"] - before["generated_tokens_total"] < CONTEXT
    assert after["responses_total/499"] == before.get("responses_total/499", 0) + 1


def test_a_request_that_breaks_the_model_fails_alone(tmp_path):
    tensors = seeded_tensors(CONFIG)
    tensors["model.embed_tokens.weight"][7] = np.nan
    model = write_checkpoint(tmp_path / "broken", tensors)
    with serving(model, may_log="") as server:
        usage = {"stream": True, "stream_options": {"include_usage": True}}
        bystander = server.complete(max_tokens=500, logit_bias={"7": -100}, **usage)
        with pytest.raises(openai.InternalServerError):
            server.complete([7], stream=True)
        chunks = server.complete(logit_bias={"7": 100}, stream=True)  # it has a first token, but no second
        with pytest.raises(openai.APIError, match="its log says why"):
            list(chunks)
        assert list(bystander)[-1].usage.completion_tokens == 500
        assert server.wait_until_idle()["responses_total/500"] == 2
    assert "ModelError" in (tmp_path / "server.log").read_text()


@pytest.mark.parametrize("provider", [CPU, pytest.param(CUDA, marks=pytest.mark.sweep)])
def test_the_event_loop_is_woken_once_a_step(model, provider, monkeypatch):
    move_caches(monkeypatch, model.parent / "cache", "llm")
    loaded = Model(model, provider=provider, kv_cache_bytes=1 << 22, speculate=False)
    body = {"prompt": "a", "n": 16, "max_tokens": 20, "ignore_eos": True, "stream": True}
    with (
        mock.patch.object(Dispatcher, "_deliver", autospec=True, side_effect=Dispatcher._deliver) as deliver,
        TestClient(create_app(loaded, "tiny"), base_url="http://localhost") as client,
    ):
        assert client.post("/v1/completions", json=body).text.endswith("data: [DONE]\n\n")
    stats = loaded.engine.stats()
    assert stats.generated_tokens == 16 * 20 and stats.steps <= 20 + 16
    assert deliver.call_count <= stats.steps + 2  # on a GPU, first and last tokens do not wait for a step


def test_a_full_queue_answers_429(model):
    flags = [f"--context-length={CONTEXT}", "--max-pending=4", "--max-batch-size=2"]
    with serving(model, *flags) as server:
        with server.post_without_reading(ENDLESS | {"n": 3}):
            server.wait_for(replies_running=2, replies_waiting=1)
            with pytest.raises(openai.RateLimitError):
                server.complete(n=2)
            with server.post_without_reading(ENDLESS, missing_bytes=1):
                server.wait_for(replies_pending=4)
                with pytest.raises(openai.RateLimitError) as caught:
                    server.chat(stream=True)
                assert (caught.value.code, caught.value.response.headers["Retry-After"]) == (
                    "queue_full",
                    "1",
                )
                assert server.http.get("/health").status_code == 200
        server.wait_until_idle()
        assert len(server.complete(n=4).choices) == 4
        with pytest.raises(openai.BadRequestError, match="the limit is 4"):
            server.complete(n=5)


def test_a_client_that_stalls_is_dropped(model):
    flags = [f"--context-length={CONTEXT}", "--client-timeout=0.5", "--name=" + "long" * 5000]  # fat chunks
    with serving(model, *flags, may_log="without completing response") as server:
        with server.post_without_reading(ENDLESS, missing_bytes=1) as connection:
            assert connection.recv(12) == b"HTTP/1.1 408"
        with server.post_without_reading(ENDLESS | {"n": 8, "stream": True}):
            server.wait_for(**{"responses_total/499": 1})
            assert server.wait_until_idle()["generated_tokens_total"] < 8 * ENDLESS["max_tokens"]


def test_the_key_is_needed_and_sigterm_lets_a_request_finish(model):
    with serving(model, api_key="sesame") as server:
        listening = [each for each in psutil.Process(server.process.pid).net_connections() if not each.raddr]
        assert [each.laddr.ip for each in listening] == ["127.0.0.1"]
        with pytest.raises(openai.AuthenticationError):
            server.client.with_options(api_key="sesam").models.list()
        keyless = {"Authorization": "Bearer é".encode("latin-1")}
        statuses = [server.http.get(path, headers=keyless).status_code for path in ("/metrics", "/health")]
        assert statuses == [401, 200]
        assert server.http.get("/v1/models", headers={"Host": "any.example"}).status_code == 200

        usage = {"stream": True, "stream_options": {"include_usage": True}}
        chunks = server.complete(max_tokens=500, extra_body={"ignore_eos": True}, **usage)
        next(chunks)
        server.process.send_signal(signal.SIGTERM)
        assert list(chunks)[-1].usage.completion_tokens == 500
        assert server.process.wait(60) == 128 + signal.SIGTERM


def test_the_command_says_why_it_cannot_start(tmp_path, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for flags, words in [
            ([f"--port={taken.getsockname()[1]}"], "cannot listen on 127.0.0.1"),
            (["--port=70000"], "from 0 to 65535"),
            (["--port=0", "--max-pending=0"], "--max-pending must be above 0"),
            (["--port=0", "--api-key="], "the API key is empty"),
            (["--port=0"], "config.json"),
        ]:
            assert main(["serve", str(tmp_path), *flags]) == 1
            assert words in capsys.readouterr().err
