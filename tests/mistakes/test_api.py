"""Each likely mistake in a program gets onnxruntime's exception, the cause, and a next step that works."""

import re
import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest

import gpurt
from gpurt import InvalidArgument
from gpurt.api.config_keys import KEYS, config_mistake

CPU = "CPUExecutionProvider"
X, IDS = np.ones((1, 3, 8, 8), np.float32), np.ones((1, 3), np.int64)


def load(path="image.onnx", *arguments, **keywords):
    return gpurt.InferenceSession(
        path, *arguments, **keywords | {"providers": keywords.get("providers", [CPU])}
    )


def run_text(**feeds):
    return load("text.onnx").run(None, feeds)


def run_bound(*calls):
    session = load()
    binding = session.io_binding()
    for name, *arguments in calls:
        getattr(binding, name)(*arguments)
    session.run_with_iobinding(binding)


def configure(key, value):
    gpurt.SessionOptions().add_session_config_entry(key, value)


def fix_dimension(name):
    options = gpurt.SessionOptions()
    options.add_free_dimension_override_by_name(name, 2)
    load("image.onnx", options)


FEED, FETCH = ("bind_cpu_input", "pixels", X), ("bind_output", "logits")
# The call as a function of what is wrong, the wrong thing, the exception, its text, and what that leads to.
MISTAKES = {
    "a ModelProto": (load, onnx.ModelProto(), TypeError, r"`\.SerializeToString\(\)`", None),
    "a tilde": (load, "~/image.onnx", gpurt.NoSuchFile, "Only a shell expands ~", None),
    "a web page": (load, b"<html>", gpurt.InvalidProtobuf, "a web page", None),
    "a compiler's order": (
        lambda x: gpurt.ModelCompiler(x, "image.onnx"),
        "a.onnx",
        TypeError,
        r"\(SessionOptions\(\), model",
        gpurt.SessionOptions(),
    ),
    "providers for options": (lambda x: load("image.onnx", x), [CPU], TypeError, r"providers=\[", None),
    "one provider": (lambda x: load(providers=x), CPU, ValueError, "must be a list", [CPU]),
    "one pair": (lambda x: load(providers=x), (CPU, {}), ValueError, r"providers=\[\(", [(CPU, {})]),
    "one dict": (
        lambda x: load(provider_options=x),
        {"a": 1},
        ValueError,
        r"such as \[\{'a': 1\}\]",
        [{"a": 1}],
    ),
    "a short name": (
        lambda x: gpurt.SessionOptions().add_provider(x, {}),
        "cpu",
        RuntimeError,
        f"mean '{CPU}'",
        CPU,
    ),
    "a C library": (
        gpurt.SessionOptions().register_custom_ops_library,
        "ops.so",
        gpurt.errors.NotImplemented,
        "load_plugin",
        None,
    ),
    "a bare array": (lambda x: load().run(None, x), X, TypeError, "dict from names to arrays", {"pixels": X}),
    "swapped": (
        lambda x: load().run(*x),
        ({"pixels": X}, None),
        TypeError,
        "come second",
        (None, {"pixels": X}),
    ),
    "one output": (lambda x: load().run(x, {"pixels": X}), "logits", TypeError, r"\['logits'\]", ["logits"]),
    "a wrong output": (
        lambda x: load().run([x], {"pixels": X}),
        "logit",
        InvalidArgument,
        "mean 'logits'",
        "logits",
    ),
    "run options": (
        lambda x: load().run(None, {"pixels": X}, x),
        {},
        TypeError,
        "RunOptions",
        gpurt.RunOptions(),
    ),
    "a wrong input": (lambda x: load().run(None, {x: X}), "input", ValueError, "mean 'pixels'", "pixels"),
    "a missing input": (
        lambda x: run_text(input_ids=IDS, **x),
        {},
        ValueError,
        r"Add 'mask', a tensor\(int64\)",
        {"mask": IDS},
    ),
    "an extra input": (
        lambda x: run_text(input_ids=IDS, mask=IDS, **x),
        {"types": IDS},
        InvalidArgument,
        "leave out",
        {},
    ),
    "ragged rows": (
        lambda x: run_text(input_ids=x, mask=IDS),
        [[1, 2, 3], [1]],
        InvalidArgument,
        "padding",
        [[1, 2, 3], [1, 0, 0]],
    ),
    "another size": (
        lambda x: load().run(None, {"pixels": x}),
        X[:, :, :7],
        InvalidArgument,
        "Resize, pad",
        X,
    ),
    "sizes that clash": (
        lambda x: run_text(input_ids=IDS, mask=x),
        IDS[:, :2],
        InvalidArgument,
        "Make 'seq' one size",
        IDS,
    ),
    "a long input": (
        lambda x: run_text(input_ids=[[1] * x], mask=[[1] * x]),
        20,
        InvalidArgument,
        "Feed other sizes",
        16,
    ),
    "a foreign token": (
        lambda x: run_text(input_ids=x * IDS, mask=IDS),
        100,
        InvalidArgument,
        "has 100 rows",
        99,
    ),
    "no bound output": (
        lambda x: run_bound(FEED, *x),
        [],
        RuntimeError,
        r"`bind_output\('logits'\)`",
        [FETCH],
    ),
    "no bound input": (lambda x: run_bound(FETCH, *x), [], RuntimeError, "Add 'pixels'", [FEED]),
    "a numbered device": (
        lambda x: run_bound(FEED, (*FETCH, x)),
        "cpu:0",
        InvalidArgument,
        "is device_id",
        "cpu",
    ),
    "an array for a pointer": (
        lambda x: run_bound(("bind_input", "pixels", "cpu", 0, X.dtype, X.shape, x), FETCH),
        X,
        TypeError,
        "x.ctypes.data",
        X.ctypes.data,
    ),
    "a wrong buffer": (
        lambda x: run_bound(FEED, x),
        ("bind_ortvalue_output", "logits", gpurt.OrtValue.ortvalue_from_numpy(X.copy())),
        RuntimeError,
        "`bind_output` with no buffer",
        FETCH,
    ),
    "a list for an array": (
        gpurt.OrtValue.ortvalue_from_numpy,
        [1],
        TypeError,
        "np.asarray",
        np.asarray([1]),
    ),
}
SLIPS = {
    "a provider": (lambda x: load(providers=[x]), "CpuExecutionProvider", f"did you mean '({CPU})'"),
    "TensorRT": (lambda x: load(providers=[x]), "TensorrtExecutionProvider", f"gpurt has .*'({CPU})'"),
    "a keyword": (lambda x: load(**{x: None}), "sess_option", "did you mean '(sess_options)'"),
    "a key": (lambda x: configure(x, "1"), "session.disable_cpu_fallback", "did you mean '(.*_ep_fallback)'"),
    "a bare key": (lambda x: configure(x, "1"), "use_float16", "did you mean '(ep.cuda.use_float16)'"),
    "a flag": (lambda x: configure("session.map_weight_files", x), "true", "only if it is '(1)'"),
    "a dimension": (fix_dimension, "bach", "did you mean '(batch)'"),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake(name):
    call, wrong, kind, pattern, right = MISTAKES[name]
    with pytest.raises(kind, match=pattern):
        call(wrong)
    if right is not None:
        call(right)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", SLIPS)
def test_a_slip_that_would_be_ignored_draws_a_warning(name):
    call, wrong, pattern = SLIPS[name]
    with pytest.warns(UserWarning, match=pattern) as caught:
        call(wrong)
    call(re.search(pattern, str(caught[0].message))[1])


@pytest.mark.parametrize(
    "x",
    [
        X.astype(np.float64),
        X.astype(np.uint8),
        X[0],
        X[None],
        X.transpose(0, 2, 3, 1),
        X[0].transpose(1, 2, 0),
    ],
    ids=["float64", "uint8", "CHW", "an extra axis", "NHWC", "HWC"],
)
def test_the_code_in_a_message_mends_the_feed(x):
    session = load()
    with pytest.raises(InvalidArgument, match="but the model declares") as caught:
        session.run(None, {"pixels": x})
    mended = eval(re.search("`(.*?)`", str(caught.value))[1], {"x": x})
    np.testing.assert_array_equal(session.run(None, {"pixels": mended})[0], np.full((1, 4, 6, 6), 27))


def test_a_binding_gets_the_advice_that_run_does():
    session = load("text.onnx")
    binding = session.io_binding()
    binding.bind_cpu_input("input_ids", IDS)
    binding.bind_cpu_input("mask", IDS[:, :2])
    binding.bind_output("hidden")
    with pytest.raises(RuntimeError, match="Make 'seq' one size"):
        session.run_with_iobinding(binding)


def test_a_path_in_a_suggested_command_is_one_word():
    folder = Path("checkpoint").rename("it's $HOME; x")
    with pytest.raises(gpurt.InvalidProtobuf) as caught:
        load(folder)
    assert str(folder) in shlex.split(re.search("`(optimum-cli.*)`", str(caught.value))[1])


def test_each_documented_config_key_is_known():
    page = (Path(gpurt.__file__).parents[1] / "docs/reference/options.md").read_text()
    assert set(re.findall(r"`((?:session|ep)\.\w+)`", page)) <= set(KEYS)


@pytest.mark.parametrize(
    "key",
    [
        "session.disable_prepacking",
        "session.use_env_allocators",
        "ep.cudaexecutionprovider.tuning",
        "my.gain",
    ],
)
def test_other_keys_pass_in_silence(key):
    assert config_mistake(key, "true") is None


def test_compiling_for_a_session_chooses_its_providers_once():
    calls = []

    def delegate(devices, *_):
        calls.append(devices)
        return [device for device in devices if device.ep_name == CPU]

    options = gpurt.SessionOptions()
    options.set_provider_selection_policy_delegate(delegate)
    options.add_session_config_entry("ep.context_enable", "1")
    assert gpurt.InferenceSession("image.onnx", options).get_providers() == [CPU]
    assert len(calls) == 1
