import hashlib
import os
import tracemalloc

import pytest

import gpurt
from gpurt.graph import files
from gpurt.package import assets
from tests.robustness.damage import DAMAGE, damage_all
from tests.support.packages import contents, load, write_package_with_asset


def test_the_hash(runtime, tmp_path):
    def digest():
        return runtime.ModelPackage.compute_directory_hash(str(tmp_path))

    (tmp_path / "a").mkdir()
    assert digest() == "sha256:" + hashlib.sha256().hexdigest()
    for text, name in enumerate(["a/b.txt", "a.txt", "B.txt"], start=1):
        (tmp_path / name).write_text(str(text))
    assert digest() == "sha256:4442149fa6b156ec8921b54fce63109744a4f2e32834a5e7c47dda04d79d5cc7"
    (tmp_path / "link").symlink_to("a.txt")
    with pytest.raises(ValueError):
        digest()


def test_hashing_streams(tmp_path):
    with (tmp_path / "large").open("wb") as file:
        file.truncate(64 << 20)
    tracemalloc.start()
    try:
        gpurt.ModelPackage.compute_directory_hash(tmp_path)
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()


@pytest.fixture
def hashings(monkeypatch):
    calls, hash_files = [], assets.hash_files
    monkeypatch.setattr(assets, "hash_files", lambda *given: calls.append(given) or hash_files(*given))
    return calls


def test_a_verification_lasts_across_processes_until_a_file_changes(root, hashings, monkeypatch):
    _, folder = write_package_with_asset(root, 5)
    before = contents(root)
    assert load(root) == 5
    monkeypatch.setattr(assets, "_verified", set())  # as in a new process
    assert (load(root), len(hashings), contents(root)) == (5, 1, before)

    file = folder / "weights.bin"
    status = file.stat()
    file.write_bytes(bytes(status.st_size))
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    for _ in range(2):
        with pytest.raises(gpurt.PackageError, match=rf"{folder.name} is damaged.*weights\.bin"):
            load(root)


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_cache_entry_is_verified_again(root, hashings, verdicts, kind):
    write_package_with_asset(root, 5)
    load(root)
    damage_all(verdicts, kind)
    for _ in range(2):
        assets._verified.clear()
        assert (load(root), len(hashings)) == (5, 2)


def test_an_asset_that_changes_between_its_check_and_its_use(root, monkeypatch):
    _, folder = write_package_with_asset(root, 5)
    file, read_model = folder / "weights.bin", files.read_model
    monkeypatch.setattr(
        files,
        "read_model",
        lambda *given: file.write_bytes(bytes(file.stat().st_size)) and read_model(*given),
    )
    with pytest.raises(gpurt.PackageError, match="is damaged or was edited"):
        load(root)


def test_a_cache_that_cannot_be_written(root, hashings, verdicts):
    (verdicts / "assets").write_text("in the way")
    write_package_with_asset(root, 5)
    assert (load(root), load(root), len(hashings)) == (5, 5, 1)


def test_an_asset_that_the_variant_does_not_use_is_not_read(root, hashings):
    write_package_with_asset(root, 5)
    other = root / "shared_assets" / f"sha256-{'0' * 64}"
    other.mkdir()
    assert (load(root), len(hashings)) == (5, 1)
    context = gpurt.ModelPackageContext(root)
    assert context.resolve_string_ref("sha256:" + "0" * 64) == str(other)
    with pytest.raises(gpurt.PackageError, match="damaged"):
        context.resolve_string_ref("sha256:" + "0" * 64, verify=True)


def move_into_hub_cache(package, cache):
    """As huggingface_hub lays a repository out: large files go to a store that all repositories share."""
    repository = cache / "models--owner--name"
    snapshot = repository / "snapshots" / ("c" * 40)
    for name, data in contents(package).items():
        if data is not None:
            digest = hashlib.sha256(data).hexdigest()
            blob = repository / "blobs" / digest
            stored = cache / "blobs" / digest[:2] / digest if name.endswith(".bin") else blob
            for path in (blob, stored, snapshot / name):
                path.parent.mkdir(parents=True, exist_ok=True)
            stored.write_bytes(data)
            if not blob.exists():
                blob.symlink_to(os.path.relpath(stored, blob.parent))
            (snapshot / name).symlink_to(os.path.relpath(blob, (snapshot / name).parent))
    return snapshot


def test_a_package_in_the_hugging_face_cache_needs_no_consent(root, tmp_path):
    write_package_with_asset(root, 5)
    snapshot = move_into_hub_cache(root, tmp_path / "hub")
    assert load(snapshot) == 5
    gpurt.ModelPackage.open(snapshot).commit(tmp_path / "copy")
    assert load(tmp_path / "copy") == 5

    (snapshot / "a/model.onnx").unlink()
    (snapshot / "a/model.onnx").symlink_to(root / "a/model.onnx")
    with pytest.raises(gpurt.PackageError, match="leaves the package"):
        load(snapshot)
