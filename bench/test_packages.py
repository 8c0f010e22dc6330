"""Opening a large package, and hashing a large asset."""

import tracemalloc

import pytest

import gpurt
from tests.support.packages import WEIGHTS_FOLDER, variant, write_json, write_package

VARIANTS = 1000


def test_opening_1000_variants(benchmark, runtime, tmp_path):
    benchmark.group = f"Opening a package of {VARIANTS} variants"
    variants = {f"v{index}": variant(executor_info={"ort": "ort.json"}) for index in range(VARIANTS)}
    for name in variants:
        info = {"model_file": "model.onnx", "session_options": {WEIGHTS_FOLDER: "weights"}}
        write_json(tmp_path / name / "ort.json", info)
    write_package(tmp_path, variants, models=False)
    context = benchmark.pedantic(runtime.ModelPackageContext, [str(tmp_path)], rounds=5)
    assert context.get_variant_count("m") == VARIANTS


@pytest.mark.parametrize("megabytes", [64, 1024])
def test_hashing(benchmark, record_property, tmp_path, megabytes):
    benchmark.group = "Hashing an asset"
    with (tmp_path / "weights.bin").open("wb") as file:
        file.truncate(megabytes << 20)
    tracemalloc.start()
    try:
        benchmark.pedantic(gpurt.ModelPackage.compute_directory_hash, [tmp_path], rounds=2)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    record_property("peak MB", peak / 1e6)
    assert peak < 4 << 20
