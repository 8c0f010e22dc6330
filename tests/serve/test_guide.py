"""Runs the Python of docs/guides/serve.md, with a tiny model in place of the real one."""

import os
import re
import socket
from unittest import mock

import httpx
import pytest

from gpurt.ray.cluster import private_ray
from tests.serve.process import ENDLESS, ROOT, Server

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
URL = "http://127.0.0.1:8000/v1"
CLIENT, RAY_RECIPE = re.findall(
    r"(?ms)^```python\n(.*?)^```", (ROOT / "docs/guides/serve.md").read_text("utf-8")
)


def run_client(url, name):
    assert URL in CLIENT
    exec(
        CLIENT.replace(URL, url).replace(MODEL, name).replace("100,", '100, "seed": 0,'),
        {"__name__": "guide"},
    )


def test_the_client(server, capsys):
    run_client(server.url, "tiny")
    assert re.search("yes=(True|False)\n$", capsys.readouterr().out)


@pytest.mark.sweep
def test_the_app_on_ray_serve(tiny_model, capsys):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    recipe = RAY_RECIPE.replace(MODEL, str(tiny_model)).replace('"num_gpus": 1', '"num_cpus": 0')
    variables = {"PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": "", "GPURT_API_KEY": "none"}
    variables["GPURT_CACHE_DIR"] = str(tiny_model.parent / "cache")
    with private_ray(), mock.patch.dict(os.environ, variables):
        import ray
        from ray import serve

        ray.init("local", num_cpus=1, num_gpus=0, include_dashboard=False, object_store_memory=100 << 20)
        try:
            serve.start(http_options={"host": "127.0.0.1", "port": port})
            exec(recipe, module := {"__name__": "llm"})
            serve.run(module["app"])
            server = Server(None, f"http://127.0.0.1:{port}/v1", "none")
            run_client(server.url, str(tiny_model))
            assert re.search("yes=(True|False)\n", capsys.readouterr().out)
            assert httpx.get(f"{server.url}/models").status_code == 401

            assert serve.status().applications["default"].deployments["Server"].replica_states == {
                "RUNNING": 2
            }
            with server.post_without_reading(ENDLESS | {"stream": True}) as connection:
                assert connection.recv(12) == b"HTTP/1.1 200"
            assert (
                server.wait_for(**{"responses_total/499": 1, "kv_blocks_used": 0})["generated_tokens_total"]
                < 4000
            )
        finally:
            serve.shutdown()
            ray.shutdown()
