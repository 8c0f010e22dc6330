"""What CUDA's payloads run on, and what becomes of those that are damaged or from elsewhere."""

import hashlib
import struct
from pathlib import Path

import numpy as np
import onnx
import pytest

import gpurt
from gpurt.backends.cuda import architectures
from gpurt.backends.cuda.aot import payload
from tests import emulator
from tests.compiled.support import (
    X,
    assert_is_the_layer,
    compiler_for,
    embedded,
    layer,
    load,
    options_with,
    save,
)
from tests.emulator.processes import run_on
from tests.support import CUDA, parse_model, present_architecture

Compatibility = gpurt.OrtCompiledModelCompatibility
OPTIMAL, RECOMPILE = Compatibility.EP_SUPPORTED_OPTIMAL, Compatibility.EP_SUPPORTED_PREFER_RECOMPILATION
UNSUPPORTED = Compatibility.EP_UNSUPPORTED
FIXTURES = Path(__file__).parent / "format1"
PREFIX_BYTES = 44


@pytest.fixture
def compiled(tmp_path):
    """The model and its payload."""
    compiler_for(save(layer(), tmp_path)).compile_to_file()
    return tmp_path / "model_ctx.onnx", tmp_path / "model_ctx_cuda_0.bin"


@pytest.fixture
def without_kernels(monkeypatch):
    """For payloads of other architectures, whose kernels nobody will load."""
    from gpurt.backends.cuda.driver import compiler

    monkeypatch.setattr(compiler, "cubins_for", lambda sources, device: {})


def edit(path, change):
    model = onnx.load(path)
    change(model)
    onnx.save(model, path)


def set_attribute(path, name, value):
    def change(model):
        next(each for each in model.graph.node[0].attribute if each.name == name).s = value

    edit(path, change)


@pytest.mark.parametrize(
    ("info", "gpu", "expected"),
    [
        ("format=1;arch=sm_90;cuda=13000", "sm_90", OPTIMAL),
        ("format=1;arch=sm_80;cuda=13000", "sm_86", RECOMPILE),
        ("format=1;arch=sm_100;cuda=13000", "sm_103", RECOMPILE),
        ("format=1;arch=sm_86;cuda=13000", "sm_80", UNSUPPORTED),
        ("format=1;arch=sm_80;cuda=13000", "sm_90", UNSUPPORTED),
        ("format=1;arch=sm_100;cuda=13000", "sm_120", UNSUPPORTED),
        ("format=1;arch=sm_90;cuda=14000", "sm_90", UNSUPPORTED),
        ("format=2;arch=sm_90;cuda=13000", "sm_90", UNSUPPORTED),
        ("format=1;arch=sm_90;cuda=13000;later=1", "sm_90", OPTIMAL),
        ("nonsense", "sm_90", UNSUPPORTED),
    ],
)
def test_compatibility(info, gpu, expected):
    assert gpurt.get_model_compatibility_for_ep_devices([gpurt.get_virtual_device(gpu)], info) == expected


def test_the_queries_refuse_what_they_cannot_answer(compiled, tmp_path):
    cpu, cuda = gpurt.get_ep_devices()[:2]
    info = gpurt.get_compatibility_info_from_model(compiled[0], CUDA)
    assert gpurt.get_model_compatibility_for_ep_devices([cuda], info) == OPTIMAL
    assert gpurt.get_model_compatibility_for_ep_devices([cpu], info) == Compatibility.EP_NOT_APPLICABLE
    assert gpurt.get_compatibility_info_from_model(compiled[0], "Other") is None
    for call in (
        lambda: gpurt.get_model_compatibility_for_ep_devices([], info),
        lambda: gpurt.get_model_compatibility_for_ep_devices([cpu, cuda], info),
        lambda: gpurt.get_compatibility_info_from_model(tmp_path / "absent.onnx", CUDA),
        lambda: gpurt.get_compatibility_info_from_model_bytes(b"junk", CUDA),
    ):
        with pytest.raises(RuntimeError):
            call()


@pytest.mark.parametrize("name", ["sm_75", "sm_80", "sm_90", "sm_100", "sm_120"])
def test_a_payload_fits_every_gpu_that_takes_it(name):
    target = architectures.most_limited_target(architectures.parse(name), 1)
    cards = [card for card in emulator.ARCHITECTURES.values() if card.runs_cubin_for(target.architecture)]
    assert target.max_shared_bytes == min(card.shared_bytes_per_block for card in cards)


@pytest.mark.emulated
def test_a_later_minor_version_runs_it_with_a_warning(tmp_path):
    (tmp_path / "a.onnx").write_bytes(embedded(layer(), architecture="sm_80"))
    result = run_on(
        "--arch sm_86",
        f"""if True:
        import gpurt, pytest
        from gpurt.backends.cuda.driver import compiler
        from tests.compiled.support import assert_is_the_layer, load
        compiler.nvrtc = None
        with pytest.warns(UserWarning, match="for sm_80, and the GPU is sm_86"):
            assert_is_the_layer(load({str(tmp_path / "a.onnx")!r}))
        with pytest.raises(gpurt.Fail, match="fail_on_suboptimal"):
            load({str(tmp_path / "a.onnx")!r}, {{"session.fail_on_suboptimal_compiled_model": 1}})
        """,
    )
    assert (result.returncode, result.stderr) == (0, "")


def test_a_payload_for_another_gpu(compiled, tmp_path, without_kernels):
    other = "sm_75" if present_architecture() != "sm_75" else "sm_90"
    compiler_for(tmp_path / "model.onnx", other).compile_to_file(tmp_path / "other.onnx")
    (tmp_path / "other_cuda_0.bin").replace(compiled[1])
    with pytest.raises(
        gpurt.Fail, match=rf"other\.onnx cannot run .* for {other}"
    ):  # before any payload is read
        load(tmp_path / "other.onnx")
    with pytest.raises(gpurt.Fail, match=rf"model_ctx_cuda_0\.bin.* cannot run .* for {other}"):
        load(compiled[0])
    with pytest.raises(gpurt.InvalidGraph, match="belongs to another compiled model"):
        gpurt.verify_compiled_model(compiled[0])


def test_a_payload_from_a_newer_format(compiled):
    data = compiled[1].read_bytes()
    compiled[1].write_bytes(data[:8] + struct.pack("<I", 2) + data[12:])
    with pytest.raises(gpurt.Fail, match=r"cuda_0\.bin.* format 2.* upgrade gpurt"):
        load(compiled[0])


def test_any_damage_is_found(compiled):
    model, file = compiled
    data, rng = file.read_bytes(), np.random.default_rng(0)
    assert gpurt.verify_compiled_model(model) == 1
    for position in [*range(PREFIX_BYTES + 30), *rng.integers(len(data), size=30)]:
        flipped = data[:position] + bytes([data[position] ^ 1 << rng.integers(8)]) + data[position + 1 :]
        for damaged in (flipped, data[:position]):
            file.unlink()
            file.write_bytes(damaged)
            with pytest.raises((gpurt.InvalidGraph, gpurt.Fail), match=r"model_ctx_cuda_0\.bin"):
                load(model)


def test_nonsense_behind_a_right_checksum_is_an_error_or_harmless(tmp_path, without_kernels):
    compiler_for(save(layer(), tmp_path)).compile_to_file()
    model, file = tmp_path / "model_ctx.onnx", tmp_path / "model_ctx_cuda_0.bin"
    data, rng, refused = file.read_bytes(), np.random.default_rng(0), 0
    for position in rng.integers(PREFIX_BYTES, 700, size=150):
        body = bytearray(data[PREFIX_BYTES:])
        body[position - PREFIX_BYTES] = rng.integers(256)
        digest = hashlib.sha256(body)
        file.unlink()
        file.write_bytes(data[:12] + digest.digest() + body)
        set_attribute(model, "notes", f"sha256:{digest.hexdigest()}".encode())
        options = options_with()
        options.log_severity_level = 3
        try:
            gpurt.InferenceSession(model, options, [CUDA])
        except Exception as error:
            assert type(error).__module__ == "gpurt.errors"
            refused += 1
    assert refused > 50


@pytest.mark.parametrize(
    "name", ["../outside.bin", "/etc/hostname", "link.bin", "a\0b", "folder", "absent.bin"]
)
def test_a_payload_is_a_regular_file_inside_the_folder(compiled, tmp_path, name):
    inner = tmp_path / "inner"
    (inner / "folder").mkdir(parents=True)
    (inner / "link.bin").symlink_to(compiled[1].rename(tmp_path / "outside.bin"))
    model = compiled[0].rename(inner / "model.onnx")
    set_attribute(model, "ep_cache_context", name.encode())
    with pytest.raises((gpurt.Fail, gpurt.NoSuchFile), match="the payload"):
        load(model)


def test_another_build_rebuilds_the_kernels(compiled, monkeypatch):
    monkeypatch.setattr(payload, "build_digest", lambda: "another")
    with pytest.warns(UserWarning, match="another build of gpurt"):
        assert_is_the_layer(load(compiled[0]))
    with pytest.raises(gpurt.ModelRequiresCompilation, match="another build"):
        load(compiled[0], {"session.disable_model_compile": 1})


@pytest.mark.emulated
@pytest.mark.parametrize("name", ["embedded", "in_a_file", "external_only", "all"])
def test_models_in_the_first_format_still_open(name):
    """These files stand for what users have stored. They are never made again."""
    with pytest.warns(UserWarning, match="another build of gpurt"):
        session = load(FIXTURES / f"{name}.onnx")
    x = np.float32([[1, 2, 3, 4]])
    np.testing.assert_array_equal(
        session.run(None, {"x": x})[0], x @ np.arange(16).reshape(4, 4) + [1, 2, 3, 4]
    )


def test_a_virtual_device_never_runs_and_is_never_picked():
    device, options = gpurt.get_virtual_device("sm_86"), options_with()
    assert device.device.metadata["is_virtual"] == "1"
    assert device.device not in gpurt.get_hardware_devices()
    options.add_provider_for_devices([device], {})
    with pytest.raises(gpurt.InvalidArgument, match="is virtual"):
        gpurt.InferenceSession(layer().SerializeToString(), options)
    options.add_session_config_entry("session.compile_only", "1")
    with pytest.raises(RuntimeError, match="cannot run"):
        gpurt.InferenceSession(layer().SerializeToString(), options).run(None, {"x": X})
    with pytest.raises(gpurt.InvalidArgument, match="sm_90"):
        gpurt.get_virtual_device("sm_9")


def test_compiling_needs_no_gpu_driver_or_cupy(tmp_path, forbid_nvrtc):
    source = save(parse_model("g (float[n] x) => (float[n] y) { y = Neg(x) }"), tmp_path)
    code = f"""if True:
        import sys
        sys.modules["cupy"] = None
        import gpurt
        options = gpurt.SessionOptions()
        options.add_provider_for_devices([gpurt.get_virtual_device({present_architecture()!r})], {{}})
        gpurt.ModelCompiler(options, {str(source)!r}).compile_to_file()
    """
    result = run_on("--gpus 0 --driver missing", code)
    assert (result.returncode, result.stderr) == (0, "")
    forbid_nvrtc()
    assert load(tmp_path / "model_ctx.onnx").run(None, {"x": np.float32([1, -2])})[0].tolist() == [-1, 2]
