"""Seeded random manifests and references. gpurt agrees with onnxruntime, and raises only its own errors."""

import copy
import json
import random
from pathlib import Path

import pytest

import gpurt
from tests.support import import_onnxruntime
from tests.support.packages import WEIGHTS_FOLDER, variant, write_json, write_package_with_asset

JUNK = [
    None,
    True,
    0,
    1,
    -3,
    1.5,
    "",
    "a",
    "x",
    "..",
    "/",
    "installed",
    "2.0",
    [],
    ["a"],
    {},
    {"x": 1},
    {"x": "y"},
]


def answer(function, *arguments, refusal=gpurt.PackageError):
    try:
        return function(*arguments)
    except refusal:
        return None


def objects_in(value):
    if isinstance(value, dict):
        yield value
        for member in value.values():
            yield from objects_in(member)


@pytest.fixture
def manifest(root):
    uri, folder = write_package_with_asset(root)
    runtime = {"session_options": {WEIGHTS_FOLDER: uri, "k": "v"}, "provider_options": {"k": "v"}}
    full = variant(
        runtime, device="cpu", compatibility_string="s", variant_directory="a", additional_metadata=1
    )
    return {
        "schema_version": "1.0",
        "layout": "portable",
        "package_name": "n",
        "shared_assets": {uri: str(folder.relative_to(root))},
        "components": {"m": {"component_name": "m", "variants": {"a": full, "b": variant()}}},
    }


def test_changed_manifests_open_where_onnxruntime_opens_them(root, manifest):
    def variants(runtime):
        context = runtime.ModelPackageContext(str(root))
        return {name: context.get_variant_names(name) for name in context.get_component_names()}

    dice, opened = random.Random(0), 0
    for _ in range(200):
        changed = copy.deepcopy(manifest)
        owner = dice.choice(list(objects_in(changed)))
        key = dice.choice([*owner, "extra"])
        if dice.random() < 0.3:
            owner.pop(key, None)
        else:
            owner[key] = dice.choice(JUNK)
        write_json(root / "manifest.json", changed)
        ours = answer(variants, gpurt)
        assert ours == answer(variants, import_onnxruntime(), refusal=RuntimeError), (key, owner)
        opened += ours is not None
    assert 50 < opened < 150


def test_damaged_bytes_give_an_error_that_names_the_manifest(root, manifest):
    dice, data = random.Random(1), json.dumps(manifest).encode()
    damaged = [b"[" * 100_000, b'{"a":' * 900 + b"1" + b"}" * 900, b"9" * 10_000]
    for _ in range(300):
        start = dice.randrange(len(data))
        damaged.append(data[:start] + dice.randbytes(dice.randrange(3)) + data[start + dice.randrange(40) :])
    messages = []
    for each in damaged:
        (root / "manifest.json").write_bytes(each)
        try:
            gpurt.ModelPackageContext(root)
        except gpurt.PackageError as error:
            messages.append(str(error))
    assert len(messages) > 200
    assert all("manifest.json" in message for message in messages)


def test_references_stay_inside_and_agree_with_onnxruntime(root):
    uri, _ = write_package_with_asset(root)
    root.with_name("secret").mkdir()
    (root / "out").symlink_to(root.with_name("secret"))
    (root / "in").symlink_to("a")
    ours, theirs = gpurt.ModelPackageContext(root), import_onnxruntime().ModelPackageContext(str(root))
    words = ["a", "a", "in", "out", ".", "..", "a..b", "model.onnx", "é \\", "C:", "weights.bin"]
    dice, resolved = random.Random(2), 0
    for _ in range(600):
        start = dice.choice(["", "", "", "/", f"{uri}/", f"{root}/"])
        reference = start + dice.choice(["/", "//"]).join(dice.choices(words, k=dice.randint(1, 3)))
        arguments = (reference, dice.choice([None, str(root / "a")]), dice.random() < 0.3)
        path = answer(ours.resolve_string_ref, *arguments)
        expected = answer(theirs.resolve_string_ref, *arguments, refusal=RuntimeError)
        assert (path and Path(path)) == (expected and Path(expected)), arguments
        assert path is None or Path(path).resolve().is_relative_to(root)
        resolved += path is not None
    assert resolved > 150


@pytest.mark.parametrize("reference", ["", "a\0b", "sha256:abc", "sha256:" + "A" * 64, "sha256:" + "0" * 65])
def test_malformed_references_are_refused(root, reference):
    write_package_with_asset(root)
    with pytest.raises(gpurt.PackageError, match="the reference"):
        gpurt.ModelPackageContext(root).resolve_string_ref(reference)


@pytest.mark.parametrize("reference", ["loop", "x" * 5000, "manifest.json/x"], ids=["loop", "long", "file"])
def test_what_the_system_cannot_follow_does_not_exist(root, reference):
    write_package_with_asset(root)
    (root / "loop").symlink_to("loop")
    with pytest.raises(gpurt.PackageError, match="does not exist"):
        gpurt.ModelPackageContext(root).resolve_string_ref(reference, must_exist=True)
    write_json(root / "manifest.json", {"schema_version": 1, "components": {"m": reference}})
    with pytest.raises(gpurt.PackageError):
        gpurt.ModelPackageContext(root)
