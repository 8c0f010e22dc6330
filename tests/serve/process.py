"""A real `gpurt serve` process on a free port of 127.0.0.1."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

from tests.llm.checkpoints import END, write_checkpoint

ROOT = Path(__file__).parents[2]
CONTEXT = 32_768
HELLO = [{"role": "user", "content": "Hello"}]
ENDLESS = {"prompt": "x", "max_tokens": CONTEXT - 10, "ignore_eos": True}


def write_tiny_model(folder):
    return write_checkpoint(folder, max_position_embeddings=CONTEXT, eos_token_id=END)


class Server:
    def __init__(self, process, url, api_key):
        self.process = process
        self.url = url
        self.client = openai.OpenAI(base_url=url, api_key=api_key or "none", max_retries=0, timeout=120)
        headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self.http = httpx.Client(base_url=url.removesuffix("/v1"), headers=headers, timeout=120)

    def chat(self, messages=HELLO, **params):
        return self.client.chat.completions.create(messages=messages, **{"model": "tiny"} | params)

    def complete(self, prompt="Once", **params):
        return self.client.completions.create(prompt=prompt, **{"model": "tiny"} | params)

    def metrics(self):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return {
            "/".join([sample.name.removeprefix("gpurt_"), *sample.labels.values()]): sample.value
            for family in families
            for sample in family.samples
        }

    def wait_for(self, **expected):
        """Returns the metrics once they have these values."""
        deadline = time.monotonic() + 120
        while not expected.items() <= (metrics := self.metrics()).items():
            assert time.monotonic() < deadline, {name: metrics.get(name) for name in expected}
            time.sleep(0.01)
        return metrics

    def wait_until_idle(self):
        return self.wait_for(replies_pending=0, replies_running=0, replies_waiting=0, kv_blocks_used=0)

    def post_without_reading(self, params, *, missing_bytes=0):
        """Returns a socket on which a completion request has been sent, but for its last bytes."""
        body = json.dumps(params).encode()
        head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
        head += f"Authorization: Bearer {self.client.api_key}\r\n"
        connection = socket.socket()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.connect(("127.0.0.1", self.http.base_url.port))
        request = f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body
        connection.sendall(request[: len(request) - missing_bytes])
        return connection


@contextlib.contextmanager
def serving(folder, *flags, api_key=None, may_log=None):
    """Serves the model in `folder` as "tiny". A line in its log without `may_log` fails the test."""
    command = [sys.executable, "-m", "gpurt", "serve", folder, "--port=0", "--name=tiny", "--provider=cpu"]
    environment = {name: value for name, value in os.environ.items() if name != "GPURT_API_KEY"}
    environment |= {"PYTHONPATH": str(ROOT), "GPURT_CACHE_DIR": str(folder.parent / "cache")}
    environment |= {"GPURT_API_KEY": api_key} if api_key else {}
    log = folder.parent / "server.log"
    with log.open("w") as stderr:
        process = subprocess.Popen(
            [*command, "--kv-cache-bytes=67108864", *flags], env=environment, stderr=stderr
        )
    try:
        while "/v1\n" not in (started := log.read_text()):
            assert process.poll() is None, log.read_text()
            time.sleep(0.02)
        server = Server(process, started.split()[-1], api_key)
        with server.client, server.http:
            yield server
        logged = log.read_text().removeprefix(started).splitlines()
        assert [line for line in logged if may_log is None or may_log not in line] == []
    finally:
        process.kill()
        process.wait()
