"""ModelCompiler and the `ep.context_*` keys, with the CUDA provider."""

import os

import numpy as np
import onnx
import pytest
from onnx import helper

import gpurt
from tests.compiled.support import (
    BIAS,
    MATRIX,
    X,
    assert_is_the_layer,
    attributes_of,
    compiler_for,
    embedded,
    layer,
    load,
    metadata_of,
    options_with,
    save,
)
from tests.support import (
    CPU,
    CUDA,
    assert_same,
    declare,
    import_onnxruntime,
    oracle_session,
    parse_model,
    present_architecture,
)

Flags = gpurt.OrtCompileApiFlags


@pytest.fixture
def source(tmp_path):
    return save(layer(), tmp_path)


@pytest.fixture(params=["gpurt", "onnxruntime"])
def ort(request):
    return gpurt if request.param == "gpurt" else import_onnxruntime()


def on_cpu(ort, source, **arguments):
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.add_provider_for_devices([each for each in ort.get_ep_devices() if each.ep_name == CPU], {})
    return ort.ModelCompiler(options, source, **arguments)


def with_a_cpu_node():
    """A string cannot be on the GPU, so this has two groups with weights, and CPU nodes between."""
    model = parse_model("""g (float[n, 2] x) => (float[n, 2] y, float[2] w) <float[2] w = {1, 2}> {
        a = Mul(x, w)  text = Cast<to=8>(a)  b = Cast<to=1>(text)  y = Add(b, w)
    }""")
    return model, {"x": np.float32([[1, 2], [3, 4]])}


def test_a_payload_in_a_file_moves_with_its_model(source, tmp_path, forbid_nvrtc):
    compiler_for(source).compile_to_file()
    source.unlink()
    compiled = onnx.load(tmp_path / "model_ctx.onnx")
    attributes = attributes_of(compiled)
    assert (attributes["embed_mode"], attributes["source"]) == (0, CUDA.encode())
    assert attributes["hardware_architecture"].decode() == present_architecture()
    assert sorted(os.listdir(tmp_path)) == ["model_ctx.onnx", attributes["ep_cache_context"].decode()]
    assert metadata_of(compiled) == {
        f"ep_compatibility_info.{CUDA}": f"format=1;arch={present_architecture()};cuda=13000",
        "external_dependencies": "ep_context_binary",
    }
    moved = tmp_path.rename(tmp_path.with_name(f"{tmp_path.name} moved"))
    forbid_nvrtc()
    assert_is_the_layer(load(moved / "model_ctx.onnx", {"session.disable_model_compile": 1}))
    data = (moved / "model_ctx.onnx").read_bytes()
    assert_is_the_layer(load(data, {"ep.context_file_path": moved / "anything.onnx"}))
    with pytest.raises(gpurt.InvalidArgument, match=r"set ep\.context_file_path"):
        load(data)


def test_files_bytes_and_streams_hold_the_same_model(source, tmp_path):
    compiler, chunks = compiler_for(source, embed_compiled_data_into_model=True), []
    compiler.compile_to_stream(chunks.append)
    compiler.compile_to_file(tmp_path / "out.onnx")
    assert compiler.compile_to_bytes() == b"".join(chunks) == (tmp_path / "out.onnx").read_bytes()
    assert sorted(os.listdir(tmp_path)) == ["model.onnx", "out.onnx"]
    assert metadata_of(onnx.load(tmp_path / "out.onnx"))["external_dependencies"] == ""
    assert_is_the_layer(load(b"".join(chunks)))


def test_no_output_takes_the_payload_of_another(source, tmp_path):
    here, other = (
        compiler_for(source),
        compiler_for(source, "sm_75" if present_architecture() != "sm_75" else "sm_90"),
    )
    data = here.compile_to_bytes()
    other.compile_to_file()
    other.compile_to_file(tmp_path / "model.other")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert here.compile_to_bytes() == data
    assert set(tmp_path.iterdir()) == before.keys()
    here.compile_to_file(tmp_path / "model.here")
    other.compile_to_stream(lambda _: None)
    assert {path: path.read_bytes() for path in before} == before
    assert_is_the_layer(load(data, {"ep.context_file_path": source}))


def test_onnxruntime_reads_the_node_and_the_compatibility_string():
    compiled, state = embedded(layer()), import_onnxruntime().capi._pybind_state
    ours = gpurt.get_compatibility_info_from_model_bytes(compiled, CUDA)
    assert state.get_compatibility_info_from_model_bytes(compiled, CUDA) == ours
    with pytest.raises(state.NotImplemented, match="EPContext"):
        oracle_session(compiled)
    with pytest.raises(gpurt.errors.NotImplemented, match=f"compiled by '{CUDA}'"):
        gpurt.InferenceSession(compiled, providers=[CPU])


def test_the_model_keeps_its_interface():
    model = layer()
    model.producer_name, model.doc_string, model.model_version = "maker", "words", 7
    helper.set_model_props(model, {"alphabet": "abc"})
    model.graph.input.append(helper.make_tensor_value_info("bias", onnx.TensorProto.FLOAT, [48]))
    plain, compiled = load(model.SerializeToString()), load(embedded(model))
    for query in ("get_inputs", "get_outputs", "get_overridable_initializers"):
        assert getattr(compiled, query)() == getattr(plain, query)()
    meta = compiled.get_modelmeta()
    assert (meta.producer_name, meta.description, meta.version) == ("maker", "words", 7)
    assert meta.custom_metadata_map["alphabet"] == "abc"
    assert_is_the_layer(compiled)


def test_other_nodes_stay_as_they_were(tmp_path):
    model, feeds = with_a_cpu_node()
    compiler = compiler_for(model, config={"ep.context_node_name_prefix": "p_"})
    with pytest.raises(gpurt.InvalidArgument, match="set_ep_context_binary_information"):
        compiler.compile_to_bytes()
    compiler.set_ep_context_binary_information(tmp_path, "named.onnx")
    compiled = compiler.compile_to_bytes()
    nodes = onnx.load_from_string(compiled).graph.node
    assert [node.op_type for node in nodes] == ["EPContext", "Cast", "Cast", "EPContext"]
    assert nodes[0].name.startswith("p_")
    assert sorted(os.listdir(tmp_path)) == ["named_cuda_0.bin", "named_cuda_1.bin"]
    session = load(compiled, {"ep.context_file_path": tmp_path / "named.onnx"})
    assert_same(session.run(None, feeds), oracle_session(model).run(None, feeds))


def test_a_compiled_model_compiles_again_for_another_gpu():
    foreign = embedded(layer(), architecture="sm_75" if present_architecture() != "sm_75" else "sm_90")
    with pytest.warns(UserWarning, match="compiled before"):
        assert_is_the_layer(load(embedded(foreign)))


@pytest.mark.parametrize("embed", ["0", "1"])
def test_a_session_writes_a_compiled_model_and_still_runs(source, tmp_path, embed):
    config = {"ep.context_enable": 1, "ep.context_embed_mode": embed}
    assert_is_the_layer(load(source, config))
    assert len(os.listdir(tmp_path)) == 3 - int(embed)
    assert_is_the_layer(load(tmp_path / "model_ctx.onnx"))
    with pytest.raises(gpurt.Fail, match="exists already"):
        load(source, config)
    with pytest.raises(gpurt.InvalidArgument, match=r"ep\.context_file_path"):
        load(source.read_bytes(), config)


def test_a_session_that_compiles_still_names_a_missing_model(tmp_path):
    with pytest.raises(gpurt.errors.NoSuchFile):
        load(tmp_path / "absent.onnx", {"ep.context_enable": 1})


def test_a_session_that_compiles_nothing_writes_nothing(ort, source, tmp_path):
    options = ort.SessionOptions()
    options.add_session_config_entry("ep.context_enable", "1")
    assert_is_the_layer(ort.InferenceSession(source, options, [CPU]))
    assert os.listdir(tmp_path) == ["model.onnx"]


def test_compiling_can_be_forbidden_and_so_can_running(source):
    with pytest.raises(gpurt.ModelRequiresCompilation, match="MatMul"):
        load(source, {"session.disable_model_compile": 1})
    assert_is_the_layer(
        gpurt.InferenceSession(source, options_with({"session.disable_model_compile": 1}), [CPU])
    )
    with pytest.raises(RuntimeError, match="cannot run"):
        load(source, {"session.compile_only": 1}).run(None, {"x": X})


def test_with_nothing_compiled_the_model_is_plain(ort, source, tmp_path):
    on_cpu(ort, source, external_initializers_file_path="rest.bin").compile_to_file(tmp_path / "out.onnx")
    assert metadata_of(onnx.load(tmp_path / "out.onnx")) == {}
    assert (tmp_path / "rest.bin").read_bytes() == MATRIX.tobytes()
    assert_is_the_layer(oracle_session(tmp_path / "out.onnx"))
    huge = {"external_initializers_size_threshold": MATRIX.nbytes + 1}
    on_cpu(ort, source, external_initializers_file_path="no.bin", **huge).compile_to_file(
        tmp_path / "out.onnx"
    )
    assert not (tmp_path / "no.bin").exists()


def test_the_caller_places_the_weights(ort, source, tmp_path):
    def place(name, value, before):
        if name == "bias":
            return None
        (tmp_path / "mine.bin").write_bytes(bytes(8) + value.numpy().tobytes())
        return ort.OrtExternalInitializerInfo("mine.bin", 8, value.tensor_size_in_bytes())

    on_cpu(ort, source, get_initializer_location_func=place).compile_to_file(tmp_path / "out.onnx")
    assert (tmp_path / "out.onnx").stat().st_size < MATRIX.nbytes
    assert_is_the_layer(oracle_session(tmp_path / "out.onnx"))


def test_bad_arguments(ort, source, tmp_path):
    errors = ort.capi.onnxruntime_pybind11_state
    for empty in ("", b""):
        with pytest.raises(ValueError):
            on_cpu(ort, empty)
    with pytest.raises(TypeError):
        on_cpu(ort, 3)
    with pytest.raises(ValueError):
        on_cpu(ort, source, external_initializers_file_path="a", get_initializer_location_func=print)
    for output in ("", f"{tmp_path}/folder/", f"{tmp_path}/bare", f"{tmp_path}/missing/out.onnx"):
        with pytest.raises(errors.InvalidArgument):
            on_cpu(ort, source).compile_to_file(output)
    with pytest.raises(errors.InvalidArgument):
        on_cpu(ort, tmp_path / "absent.onnx").compile_to_bytes()
    with pytest.raises(errors.Fail):
        on_cpu(ort, source, flags=ort.OrtCompileApiFlags.ERROR_IF_NO_NODES_COMPILED).compile_to_bytes()
    (tmp_path / "taken.onnx").write_text("mine")
    with pytest.raises(errors.Fail):
        on_cpu(ort, source, flags=int(Flags.ERROR_IF_OUTPUT_FILE_EXISTS)).compile_to_file(
            tmp_path / "taken.onnx"
        )
    with pytest.raises(errors.Fail, match="division by zero"):
        on_cpu(ort, source).compile_to_stream(lambda chunk: 1 / 0)
    assert sorted(os.listdir(tmp_path)) == ["model.onnx", "taken.onnx"]


def test_the_source_is_never_overwritten(tmp_path):
    source = save(layer(), tmp_path, external=True)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(gpurt.InvalidArgument, match="is being compiled"):
        compiler_for(source).compile_to_file(source)
    with pytest.raises(gpurt.InvalidArgument, match="is being compiled"):
        on_cpu(gpurt, source, external_initializers_file_path="weights.bin").compile_to_file()
    with pytest.raises(gpurt.InvalidArgument, match="outside"):
        on_cpu(gpurt, source, external_initializers_file_path="../weights.bin").compile_to_file()
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_full_disk_leaves_the_old_files_and_a_link_is_not_written_through(source, tmp_path, monkeypatch):
    (tmp_path / "precious").write_text("mine")
    (tmp_path / "model_ctx_cuda_0.bin").symlink_to("precious")
    compiler_for(source).compile_to_file()
    assert (tmp_path / "precious").read_text() == "mine"

    def full(descriptor):
        raise OSError(28, "No space left on device")

    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(gpurt.Fail, match="No space left"):
        compiler_for(source, config={"ep.enable_weightless_mode": 2}).compile_to_file()
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize("ir_version", [3, 10])
def test_the_same_weights_may_be_overridden_as_in_the_source(ir_version):
    model = layer()
    model.ir_version = ir_version
    model.graph.initializer.append(onnx.numpy_helper.from_array(BIAS, "unused"))
    model.graph.input.extend(declare(w.name, np.float32, w.dims) for w in model.graph.initializer)
    session, oracle = load(embedded(model)), oracle_session(model)
    ours, theirs = ({each.name for each in s.get_overridable_initializers()} for s in (session, oracle))
    assert ours == theirs
    assert_is_the_layer(session)
