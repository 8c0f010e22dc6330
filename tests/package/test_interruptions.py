"""A write is stopped at each of its calls that touch the disk: by a full disk, and by a hard exit."""

import errno
import itertools
import json
import os
import shutil
import sys

import pytest

import gpurt
from gpurt.package import atomic_write
from tests.support.packages import (
    WEIGHTS_FOLDER,
    contents,
    load,
    variant,
    write_json,
    write_model,
    write_package,
)

DISK_CALLS = {"open", "write", "sendfile", "fsync", "mkdir", "rename", "replace", "unlink", "rmdir"}
KILLED = 9


def stopping_at(count, stop, write):
    """Whether `write` got as far as that call."""
    calls = itertools.count()

    def watch(frame, event, function):
        if event == "c_call" and function.__name__ in DISK_CALLS:
            owner = function.__module__ or type(function.__self__).__module__
            if owner in ("posix", "io", "_io") and next(calls) == count:
                stop()

    sys.setprofile(watch)
    try:
        write()
    except (OSError, gpurt.PackageError, gpurt.Fail):
        pass
    finally:
        sys.setprofile(None)
    return next(calls) > count


def fill_the_disk(count, write):
    def stop():
        raise OSError(errno.ENOSPC, "No space left on device")

    return stopping_at(count, stop, write)


def kill(count, write):
    if (child := os.fork()) == 0:
        try:
            stopping_at(count, lambda: os._exit(KILLED), write)
        finally:
            os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == KILLED


def results_of(root):
    """What a reader gets: each component's result, with every hash sound."""
    if not (root / "manifest.json").exists():
        return None
    gpurt.verify_package(root)
    return {
        name: load(root, component=name) for name in gpurt.ModelPackageContext(root).get_component_names()
    }


def build(root, sources):
    return lambda: gpurt.build_package(sources / "new.onnx", root), {"model": 2}


def build_in_an_empty_folder(root, sources):
    root.mkdir()
    return build(root, sources)


def rebuild(root, sources):
    gpurt.build_package(write_model(sources / "old.onnx", 1), root)
    return build(root, sources)


def save_as(root, sources):
    write_package(sources / "pkg")
    return lambda: gpurt.ModelPackage.open(sources / "pkg").commit(root), {"m": 1}


def commit_to_several_files(root, sources):
    write_package(root, models=False, components={"m": "m", "n": "n/body.json"})
    for name, file in {"m": "component.json", "n": "body.json"}.items():
        write_json(root / name / file, {"variants": {"old": variant()}})
        write_model(root / name / "old/model.onnx", 1)
        write_model(root / name / "new/model.onnx", 2, weights_in=sources / "weights")

    def commit():
        package = gpurt.ModelPackage.open(root)
        uri = package.add_shared_asset(sources / "weights")
        for name in "mn":
            package.remove_variant(name, "old")
            package.set_variant(name, "new", json.dumps(variant({"session_options": {WEIGHTS_FOLDER: uri}})))
        package.commit()

    return commit, {"m": 2, "n": 2}


MARKS = {(save_as, fill_the_disk): [], (rebuild, kill): [pytest.mark.sweep, pytest.mark.sample]}


@pytest.mark.filterwarnings("ignore:.*use of fork", "ignore:.*also holds")
@pytest.mark.parametrize(
    ("prepare", "stop"),
    [
        pytest.param(prepare, stop, marks=MARKS.get((prepare, stop), pytest.mark.sweep))
        for prepare in (build, build_in_an_empty_folder, rebuild, save_as, commit_to_several_files)
        for stop in (fill_the_disk, kill)
    ],
)
def test_the_old_contents_or_the_new(tmp_path, monkeypatch, prepare, stop):
    monkeypatch.setattr("gpurt.package.assets._CLOCK_TICK", 0)  # no file is rewritten in place here
    place, sources = tmp_path / "place", write_model(tmp_path / "sources/new.onnx", 2).parent
    place.mkdir()
    write, new = prepare(place / "pkg", sources)
    old, untouched = results_of(place / "pkg"), contents(place)
    shutil.copytree(place, tmp_path / "start")
    write()
    finished, seen = contents(place), []
    for count in itertools.count():
        shutil.rmtree(place)
        shutil.copytree(tmp_path / "start", place)
        if not stop(count, write):
            break
        seen.append(results_of(place / "pkg"))
        assert seen[-1] in (old, new), count
        if seen[-1] == old:
            if stop is fill_the_disk:
                assert {
                    n: data for n, data in contents(place).items() if atomic_write.DRAFT not in n
                } == untouched
            write()
            assert results_of(place / "pkg") == new
            assert {name for name in contents(place) if "/." not in name} == set(finished), count
        elif (prepare, stop) == (rebuild, kill):
            write()  # which clears away the folders that the stopped one had retired
            assert contents(place) == finished, count
    assert old in seen and new in seen


def test_one_writer_at_a_time(root):
    package = gpurt.ModelPackage.open(write_package(root))
    with atomic_write.drafting(root), pytest.raises(gpurt.PackageError, match="another process is writing"):
        package.commit()
    package.commit()
    assert sorted(os.listdir(root)) == ["a", "manifest.json"]


def test_a_journal_cannot_reach_outside_its_package(root, tmp_path):
    model = write_model(tmp_path / "other/model.onnx")
    write_json(
        write_package(root) / atomic_write.DRAFT / "journal.json", {"added": [], "retired": ["../other"]}
    )
    with pytest.raises(gpurt.PackageError):
        gpurt.ModelPackage.open(root).commit()
    assert model.exists()
