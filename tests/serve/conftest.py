import pytest

from tests.serve.process import CONTEXT, serving, write_tiny_model


@pytest.fixture(scope="package")
def tiny_model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("serve") / "tiny")


@pytest.fixture(scope="package")
def server(tiny_model):
    with serving(tiny_model, f"--context-length={CONTEXT}", "--allow-host=llm.example") as server:
        yield server
