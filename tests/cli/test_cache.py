import dataclasses
import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpurt import caches


@pytest.fixture
def filled(tmp_path, monkeypatch):
    monkeypatch.setenv("GPURT_CACHE_DIR", str(tmp_path))
    names = [f"kernels/sm_90/{digit * 64}" for digit in "123"]
    names += [f"llm/{digit * 20}-int4-float16/version/model.onnx" for digit in "ab"]
    names += ["tuning/sm_90.json", "kernels/mine.cu", "llm/notes/today.txt"]
    for age, name in enumerate(names):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(bytes(100))
        os.utime(tmp_path / name, (0, 1000 - age))
    return [tmp_path / name for name in names]


def sizes(report):
    return {cache["name"]: (cache["entries"], cache["bytes"]) for cache in json.loads(report[0])["caches"]}


def test_clearing_leaves_tuning_and_files_that_are_not_gpurts(gpurt_says, filled):
    shown = {"kernels": (3, 300), "llm": (2, 200), "assets": (0, 0), "tuning": (1, 100)}
    assert sizes(gpurt_says("cache --json")) == shown
    gpurt_says("cache clear")
    assert [path.exists() for path in filled] == [False] * 5 + [True] * 3
    assert sizes(gpurt_says("cache clear tuning --json")) == {"tuning": (0, 0)}


def test_an_entry_that_is_being_written_stays(filled):
    with caches.lock_for(filled[3].parents[1]):
        caches.LLM.clear()
    assert (filled[3].exists(), filled[4].exists()) == (True, False)


def test_trimming_drops_what_was_used_longest_ago(filled):
    caches.mark_used(filled[2])
    dataclasses.replace(caches.KERNELS, limit=250).trim()
    assert [path.exists() for path in filled[:3]] == [True, False, True]


def test_compiling_while_others_clear(filled, monkeypatch):
    from gpurt.backends.cuda.driver import compiler

    monkeypatch.setattr(
        compiler, "compile_source", lambda source, _: compiler.CompiledKernel(source.encode(), "")
    )

    def work(index):
        caches.KERNELS.clear()
        caches.LLM.clear()
        return compiler.cached_cubin(f"// {index % 3}", 90)

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(120))) == [f"// {index % 3}".encode() for index in range(120)]


def test_a_tilde_in_the_folder_is_the_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("GPURT_CACHE_DIR", "~/kept")
    assert caches.cache_dir() == tmp_path / "kept"
