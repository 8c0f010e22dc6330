"""Which variant is selected, and which options its session gets."""

import pytest

import gpurt
from gpurt import OrtCompiledModelCompatibility as Compatibility
from tests.plugins.spy import NAME, Spy
from tests.support import CPU, CUDA
from tests.support.packages import (
    WEIGHTS_FOLDER,
    addend_of,
    cpu_options,
    select,
    variant,
    write_model,
    write_package,
    write_package_with_asset,
)

FIELDS = {
    "session.intra_op_num_threads": "1",
    "session.log_severity_level": "3",
    "session.enable_mem_pattern": "0",
    "session.use_deterministic_compute": "1",
    "session.graph_optimization_level": "enable_basic",
    "session.execution_mode": "parallel",
    "session.log_id": "packaged",
}


def entry(session, key):
    try:
        return session.get_session_options().get_session_config_entry(key)
    except RuntimeError:
        return None


def with_entries(options, **entries):
    for key, value in entries.items():
        options.add_session_config_entry(key, value)
    return options


def test_a_variant_sets_fields_and_entries(runtime, root):
    write_package(root, {"a": variant({"session_options": FIELDS | {"mine": "1"}})})
    session = select(root, runtime).create_session()
    options = session.get_session_options()
    assert (options.intra_op_num_threads, options.log_severity_level, options.logid) == (1, 3, "packaged")
    assert (options.enable_mem_pattern, options.use_deterministic_compute) == (False, True)
    assert options.graph_optimization_level == runtime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    assert options.execution_mode == runtime.ExecutionMode.ORT_PARALLEL
    assert [entry(session, key) for key in ("mine", *FIELDS)] == ["1", *[None] * len(FIELDS)]
    with pytest.raises(NotImplementedError):
        session.set_providers([CPU])


def test_given_options_stand_alone(runtime, root):
    write_package(root, {"a": variant({"session_options": {"package": "1"}, "provider_options": {"x": "1"}})})
    selected = select(root, runtime, with_entries(cpu_options(runtime), selecting="1"))
    given = with_entries(runtime.SessionOptions(), given="1")
    session = selected.create_session(given)
    assert [entry(session, key) for key in ("package", "selecting", "given")] == [None, None, "1"]
    assert (session.get_providers(), given.has_providers()) == ([CPU], False)


def test_the_variants_options_go_on_top_of_those_used_for_selection(root):
    write_package(root, {"a": variant({"session_options": {"both": "package"}})})
    options = with_entries(cpu_options(), both="selecting", selecting="1")
    options.logid = "mine"
    selected = select(root, options=options)
    options.add_session_config_entry("later", "1")
    session = selected.create_session()
    assert [entry(session, key) for key in ("both", "selecting", "later")] == ["package", "1", None]
    assert session.get_session_options().logid == "mine"


def test_path_keys_yield_to_given_options(runtime, root, tmp_path):
    write_package_with_asset(root, 5)
    write_model(tmp_path / "other/model.onnx", 6, weights_in=tmp_path / "other")
    given = with_entries(runtime.SessionOptions(), **{WEIGHTS_FOLDER: str(tmp_path / "other")})
    assert addend_of(select(root, runtime).create_session(given)) == 6


def test_path_keys_never_show(root):
    write_package_with_asset(root)
    selected = select(root)
    sessions = [
        selected.create_session(),
        selected.create_session(cpu_options()),
        gpurt.InferenceSession(root),
    ]
    assert [entry(session, WEIGHTS_FOLDER) for session in sessions] == [None] * 3


@pytest.fixture
def plugin(monkeypatch):
    """Its compatibility strings are the names of their verdicts."""
    spy, make_factory = Spy(), Spy.factory

    def factory(self):
        made = make_factory(self)
        made.validate_compiled_model_compatibility_info = lambda devices, info: Compatibility[info]
        return made

    monkeypatch.setattr(Spy, "factory", factory)
    gpurt.register_execution_provider_library("spy", spy.library)
    yield spy
    gpurt.unregister_execution_provider_library("spy")


def asking_for(*names, **provider_options):
    options = gpurt.SessionOptions()
    for name in names:
        options.add_provider(name, provider_options if name != CPU else {})
    return options


def test_the_highest_score_wins_and_every_variant_has_a_reason(root, plugin):
    verdicts = ["EP_UNSUPPORTED", "broken", "EP_NOT_APPLICABLE", "EP_SUPPORTED_PREFER_RECOMPILATION"]
    verdicts += ["EP_SUPPORTED_OPTIMAL"] * 2
    variants = {
        f"v{index}": variant(ep=NAME, compatibility_string=text) for index, text in enumerate(verdicts)
    }
    write_package(root, {"cpu": variant(), "gpu": variant(ep=NAME, device="gpu"), **variants})
    with pytest.warns(UserWarning, match="'v1' is skipped"):
        explanation = select(root, options=asking_for(NAME, CPU)).explain()
    assert explanation.selected == "v4"
    assert [each.score for each in explanation.variants] == [0, None, None, None, 0, 50, 100, 100]
    assert all(each.reason for each in explanation.variants)


def test_selection_walks_the_list_of_providers(root, plugin):
    write_package(root, {"big": variant(ep=NAME, compatibility_string="EP_UNSUPPORTED"), "small": variant()})
    assert select(root, options=asking_for(NAME, CPU)).create_session().get_providers() == [CPU]
    with pytest.raises(RuntimeError, match=f"'big' is skipped: .+; 'small' is skipped: it is for {CPU}"):
        select(root, options=asking_for(NAME))


def test_provider_options(root, plugin):
    write_package(root, {"a": variant({"provider_options": {"both": "package", "own": "1"}}, ep=NAME)})
    selected = select(root, options=asking_for(NAME, both="caller", mine="1"))
    merged = {"speed": "low", "both": "package", "own": "1", "mine": "1"}
    assert selected.create_session().get_provider_options() == {NAME: merged, CPU: {}}
    assert selected.create_session(gpurt.SessionOptions()).get_provider_options()[NAME] == {"speed": "low"}
    session = gpurt.InferenceSession(
        root, providers=[NAME], provider_options=[{"both": "caller", "mine": "1"}]
    )
    assert session.get_provider_options()[NAME] == merged | {"both": "caller"}
    with pytest.raises(gpurt.EPFail, match=NAME):
        selected.create_session(cpu_options())


def test_a_plugin_refuses_bad_options_before_selection(plugin):
    plugin.overrides["create_ep"] = lambda devices, info: int(info.options["speed"])
    with pytest.raises(Exception, match="low"):
        gpurt.ModelPackageOptions(asking_for(NAME))


def test_a_session_takes_a_package_and_prefers_cuda(root):
    write_package(
        root, {"cpu": variant(), "cuda": variant({"provider_options": {"device_id": "9"}}, ep=CUDA)}
    )
    session = gpurt.InferenceSession(root)
    assert (addend_of(session), session.get_provider_options()[CUDA]) == (2, {"device_id": "0"})
    assert addend_of(gpurt.InferenceSession(str(root), providers=[CPU])) == 1
    assert gpurt.InferenceSession(write_package(root)).get_providers() == [CPU]


def test_a_session_refuses_other_folders(root):
    root.mkdir()
    with pytest.raises(gpurt.InvalidProtobuf, match=r"is a folder.*no manifest\.json"):
        gpurt.InferenceSession(root)
    write_package(root, components={"m": {"variants": {}}, "n": {"variants": {}}})
    with pytest.raises(gpurt.PackageError, match=r"2 components.*select_component"):
        gpurt.InferenceSession(root)
