"""Hub downloads, against a stand-in for the client's two functions."""

import fnmatch
import shutil

import pytest
from huggingface_hub.errors import LocalEntryNotFoundError

from gpurt.llm import Model, ModelError, UnsupportedModelError
from tests.llm.checkpoints import edit_json, write_checkpoint
from tests.llm.graphs import CPU


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The repository `org/tiny`, and the folder that receives what is downloaded from it."""
    repository, snapshot = write_checkpoint(tmp_path / "repository", shards=2), tmp_path / "0123abcd"
    for spare in ("consolidated.safetensors", "pytorch_model.bin", "README.md"):
        (repository / spare).touch()
    snapshot.mkdir()

    def snapshot_download(name, allow_patterns, **_):
        for path in repository.iterdir():
            if any(fnmatch.fnmatch(path.name, pattern) for pattern in allow_patterns):
                shutil.copy(path, snapshot)
        return str(snapshot)

    def hf_hub_download(name, file, revision, **_):
        assert (name, revision) == ("org/tiny", snapshot.name)
        return shutil.copy(repository / file, snapshot)

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", hf_hub_download)
    return repository, snapshot


def test_only_the_files_needed_are_downloaded(hub):
    Model("org/tiny", provider=CPU)
    assert {path.name for path in hub[1].iterdir()} == {
        "config.json",
        "tokenizer.json",
        "tokenizer_config.json",
        "model.safetensors.index.json",
        "model-0.safetensors",
        "model-1.safetensors",
    }


def test_a_refusal_comes_before_the_weights(hub):
    repository, snapshot = hub
    edit_json(repository / "config.json", model_type="mamba")
    with pytest.raises(UnsupportedModelError, match="builder -m org/tiny -p fp32 -e cpu"):
        Model("org/tiny", provider=CPU)
    assert not list(snapshot.glob("*.safetensors"))


def test_a_failed_download_gives_its_cause(monkeypatch):
    def offline(*_, **__):
        raise LocalEntryNotFoundError("not in the cache") from ConnectionError("no route\nto host")

    monkeypatch.setattr("huggingface_hub.snapshot_download", offline)
    with pytest.raises(ModelError, match=r"org/tiny is not a folder.*: no route to host"):
        Model("org/tiny", provider=CPU)


@pytest.mark.parametrize("source", ["", "./missing", "/missing/model", "a/b/c", "~/missing model"])
def test_a_path_is_never_looked_up_on_the_hub(hub, source):
    with pytest.raises(ModelError, match="no such folder"):
        Model(source, provider=CPU)


def test_offline_errors_name_the_file_and_the_cure(hub, monkeypatch):
    def offline(*_, **__):
        raise LocalEntryNotFoundError("not in the cache") from ConnectionError("offline mode")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", offline)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(ModelError, match=r"model-0\.safetensors.*not in the cache.*HF_HUB_OFFLINE=0"):
        Model("org/tiny", provider=CPU)

    def incomplete(*_, **__):
        error = LocalEntryNotFoundError("missing (config.json)")
        error.snapshot_path = hub[1]
        raise error from ConnectionError("offline mode")

    monkeypatch.setattr("huggingface_hub.snapshot_download", incomplete)
    with pytest.raises(ModelError, match=r"config\.json.*HF_HUB_OFFLINE=0"):
        Model("org/tiny", provider=CPU)
