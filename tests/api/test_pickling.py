import copy
import json
import pickle

import numpy as np
import onnx
import pytest

import gpurt
from tests.emulator.processes import run_on
from tests.support import CPU, CUDA, assert_same, parse_model

MODEL = parse_model("g (float[n] x) => (float[n] y) <float[1] w = {1}> { y = Add(x, w) }")
BYTES, X = MODEL.SerializeToString(), np.float32([1, 2, 3])


class Labelled(gpurt.InferenceSession):
    def __init__(self, label):
        self.before = label
        super().__init__(BYTES, providers=[CPU])
        self._after = label


def again(thing):
    return pickle.loads(pickle.dumps(thing))


@pytest.mark.parametrize("source", [BYTES, "model.onnx"], ids=["bytes", "path"])
def test_a_copy_has_the_model_and_its_options_and_writes_nothing(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(MODEL, "model.onnx")
    options = gpurt.SessionOptions(logid="mine", optimized_model_filepath=str(tmp_path / "saved.onnx"))
    options.add_initializer("w", gpurt.OrtValue.ortvalue_from_numpy(np.float32([5])))
    original = gpurt.InferenceSession(source, options, [CPU])
    (tmp_path / "saved.onnx").unlink()
    monkeypatch.chdir(tmp_path.parent)
    loaded = again(again(original))
    assert_same(loaded.run(None, {"x": X}), [X + 5])
    assert (loaded.get_session_options().logid, loaded.get_providers()) == ("mine", [CPU])
    assert not (tmp_path / "saved.onnx").exists()


def test_a_copy_has_the_providers_however_they_were_chosen():
    by_device, later = gpurt.SessionOptions(), gpurt.InferenceSession(BYTES, providers=[CPU])
    by_device.add_provider_for_devices(gpurt.get_ep_devices()[-1:], {"use_tf32": "1"})
    later.set_providers([CUDA], [{"gpu_mem_limit": 2**20}])
    for original in (gpurt.InferenceSession(BYTES, by_device), later):
        assert CUDA in original.get_providers()
        assert again(original).get_provider_options() == original.get_provider_options()


def test_a_package_pickles_as_its_folder_or_as_the_selected_variant(tmp_path):
    variants = {name: {"ep": name} for name in (CUDA, CPU)}
    for name in variants:
        (tmp_path / name).mkdir()
        onnx.save(MODEL, tmp_path / name / "model.onnx")
        variants[name] |= {"variant_directory": name, "executor_info": {"ort": {"model_file": "model.onnx"}}}
    manifest = {"schema_version": "1.0", "components": {"adder": {"variants": variants}}}
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    assert again(gpurt.InferenceSession(tmp_path)).get_providers() == [CUDA, CPU]
    assert_same(again(gpurt.InferenceSession(tmp_path, providers=[CPU])).run(None, {"x": X}), [X + 1])
    selected = again(gpurt.ModelPackageContext(tmp_path).select_component("adder").create_session())
    assert selected.get_providers() == [CUDA, CPU] and CUDA in selected._model_path


def save_adder(folder, addend, form):
    """The path to load. The weight is large enough to be kept outside the model."""
    model = parse_model("g (float[n] x) => (float[n] y) { t = ReduceMax(w) y = Add(x, t) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.full(512, addend, np.float32), "w"))
    (folder / "weights").unlink(missing_ok=True)
    onnx.save(model, folder / "m.onnx", save_as_external_data=form == "external", location="weights")
    if form != "package":
        return folder / "m.onnx"
    gpurt.build_package(folder / "m.onnx", folder / "package")
    return folder / "package"


@pytest.mark.parametrize("form", ["embedded", "external", "package"])
def test_a_copy_never_holds_another_model(tmp_path, form):
    path = save_adder(tmp_path, 1, form)
    pickled, unpickled = (gpurt.InferenceSession(path, providers=[CPU]) for _ in range(2))
    data = pickle.dumps(pickled)
    save_adder(tmp_path, 2, form)
    with pytest.raises(gpurt.Fail, match="not those of the pickled session"):
        pickle.loads(data)
    with pytest.raises(pickle.PicklingError, match="changed since the session was made"):
        pickle.dumps(unpickled)
    save_adder(tmp_path, 1, form)  # as on another machine: the same bytes in other files
    assert_same(pickle.loads(data).run(None, {"x": X}), [X + 1])


def test_a_subclass_keeps_its_attributes():
    loaded = copy.deepcopy(Labelled("mine"))
    assert (type(loaded), loaded.before, loaded._after) == (Labelled, "mine", "mine")
    assert_same(copy.deepcopy(loaded).run(None, {"x": X}), [X + 1])


def test_what_belongs_to_a_process_is_named():
    custom, reading, virtual = (gpurt.SessionOptions() for _ in range(3))
    custom.register_custom_registry(gpurt.CustomRegistry())
    reading.set_ep_context_data_read_func(print, 100)
    virtual.add_provider_for_devices([gpurt.get_virtual_device("sm_90")], {})
    with pytest.raises(pickle.PicklingError, match="custom operators"):
        pickle.dumps(gpurt.InferenceSession(BYTES, custom, [CPU]))
    with pytest.raises(pickle.PicklingError, match="callback"):
        pickle.dumps(gpurt.InferenceSession(BYTES, reading, [CPU]))
    with pytest.raises(pickle.PicklingError, match="virtual"):
        pickle.dumps(virtual)
    streaming = gpurt.SessionOptions()
    streaming.add_provider(CUDA, {"user_compute_stream": "4096"})
    with pytest.raises(pickle.PicklingError, match="user_compute_stream"):
        pickle.dumps(streaming)
    with pytest.warns(UserWarning, match="not available"):
        session = gpurt.InferenceSession(BYTES, providers=[("Other", {"user_compute_stream": "4096"})])
    with pytest.raises(pickle.PicklingError, match="user_compute_stream"):
        pickle.dumps(session)


@pytest.mark.sweep
@pytest.mark.emulated
def test_a_machine_without_the_provider_skips_it():
    options = gpurt.SessionOptions()
    options.add_provider(CUDA, {})
    ways = [{}, {"providers": [CUDA]}, {"sess_options": options}]
    pickles = [pickle.dumps(gpurt.InferenceSession(BYTES, **way)) for way in ways]
    code = f"""
import pickle, warnings
for each in {pickles}:
    with warnings.catch_warnings(record=True, action="always") as caught:
        session = pickle.loads(each)
    print(*session.get_providers(), *session.run(None, {{"x": [1.0]}})[0], len(caught))
"""
    result = run_on("--gpus 0", code)
    assert result.stdout.splitlines() == [f"{CPU} 2.0 {count}" for count in (0, 1, 1)], result.stderr
