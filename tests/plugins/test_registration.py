import sys
from pathlib import Path

import numpy as np
import pytest

import gpurt
from gpurt import plugins
from gpurt.testing import ProviderTests
from tests.plugins.spy import NAME
from tests.support import CPU, CUDA, assert_same, parse_model

MODEL = parse_model("g (float[2] x) => (float[2] y) { y = Neg(x) }")
Type, Policy = gpurt.OrtHardwareDeviceType, gpurt.OrtExecutionProviderDevicePolicy
SMALLEST = """
from gpurt import plugins

class Ep(plugins.Ep):
    def get_capability(self, graph, support):
        for node in graph.nodes:
            if node.op_type == "Neg":
                support.add_nodes_to_fuse([node])

    def compile(self, graphs):
        return [lambda x: -x for graph in graphs]

class Factory(plugins.EpFactory):
    name = "SmallExecutionProvider"

    def create_ep(self, devices, info):
        return Ep()

def create_ep_factories():
    return [Factory()]
"""


def register(spy, name="spy"):
    gpurt.register_execution_provider_library(name, spy.library)
    return [device for device in gpurt.get_ep_devices() if device.ep_name not in (CPU, CUDA)]


@pytest.mark.parametrize("form", ["path", "string", "module name", "entry point"])
def test_each_form_of_library(tmp_path, monkeypatch, form):
    path = tmp_path / "small_plugin.py"
    path.write_text(SMALLEST)
    (tmp_path / "small-1.dist-info").mkdir()
    (tmp_path / "small-1.dist-info/METADATA").write_text("Name: small\nVersion: 1\n")
    (tmp_path / "small-1.dist-info/entry_points.txt").write_text("[gpurt.providers]\nsmall = small_plugin\n")
    monkeypatch.syspath_prepend(tmp_path)
    source = {"path": path, "string": str(path), "module name": "small_plugin", "entry point": None}[form]
    gpurt.register_execution_provider_library("small", source)
    try:
        assert gpurt.get_available_providers() == [CUDA, CPU, "SmallExecutionProvider"]
        assert gpurt.get_ep_devices()[-1].ep_metadata == {"version": "0.0.0", "library_path": str(path)}
        session = gpurt.InferenceSession(MODEL.SerializeToString(), providers=["SmallExecutionProvider"])
        assert session.run(None, {"x": [1, -2]})[0].tolist() == [-1, 2]
        assert session.explain().placements[0].provider == "SmallExecutionProvider"
        assert gpurt.InferenceSession(MODEL.SerializeToString()).get_providers() == [CUDA, CPU]
        del session
    finally:
        gpurt.unregister_execution_provider_library("small")
        sys.modules.pop("small_plugin", None)


@pytest.mark.parametrize(
    ("source", "cause"),
    [("import absent_module", "ModuleNotFoundError"), ("def (", "SyntaxError"), ("", "create_ep_factories")],
)
def test_a_library_that_does_not_import(tmp_path, source, cause):
    (tmp_path / "bad.py").write_text(source)
    modules = set(sys.modules)
    with pytest.raises(gpurt.Fail, match=f"'bad'.*{cause}"):
        gpurt.register_execution_provider_library("bad", tmp_path / "bad.py")
    assert gpurt.get_all_providers() == [CUDA, CPU]
    imported = [getattr(sys.modules[name], "__file__", None) for name in set(sys.modules) - modules]
    assert str(tmp_path / "bad.py") not in imported


def test_the_runtime_completes_a_device(spy):
    offered = spy.device()
    offered.ep_metadata["library_path"] = "mine"
    spy.overrides["get_supported_devices"] = lambda hardware: [offered]
    (device,) = register(spy)
    offered.ep_options["speed"] = "changed later"
    assert (device.ep_name, device.ep_vendor, device.ep_options) == (NAME, "Spies", {"speed": "low"})
    assert device.ep_metadata == {"mood": "calm", "version": "1.2.3", "library_path": "spy"}
    assert device.device is offered.device
    assert device.device not in gpurt.get_hardware_devices()
    assert device.create_sync_stream().get_handle() == 77


def test_names_must_be_free(spy):
    register(spy)
    with pytest.raises(gpurt.Fail, match="'spy' already"):
        register(spy)
    with pytest.raises(gpurt.Fail, match=f"{NAME}, which is registered already"):
        register(spy, "again")
    assert spy.log.count("factory.release") == 1


def test_limits_and_the_version_key(spy):
    spy.overrides = {"create_ep_factories": lambda: [spy.factory(f"Spy{n}") for n in range(5)]}
    with pytest.raises(gpurt.Fail, match="5 factories"):
        register(spy)
    assert spy.log.count("factory.release") == 5
    spy.overrides = {"get_supported_devices": lambda hardware: [spy.device() for _ in range(9)]}
    with pytest.raises(gpurt.Fail, match="over 8 devices"):
        register(spy)
    spy.overrides = {
        "get_supported_devices": lambda hardware: [gpurt.OrtEpDevice(hardware[0], {"version": "9"})]
    }
    with pytest.raises(gpurt.InvalidArgument, match="'version'"):
        register(spy)
    assert gpurt.get_all_providers() == [CUDA, CPU]


def test_kinds_of_memory(spy):
    device, accessible = spy.device(), gpurt.OrtDeviceMemoryType.HOST_ACCESSIBLE
    assert device.memory_info(accessible) is None
    for name in ("First", "Second"):
        device.add_allocator_info(gpurt.OrtMemoryInfo(name, device_mem_type=accessible))
    assert [device.memory_info(kind).name for kind in gpurt.OrtDeviceMemoryType] == ["Spy", "Second"]
    with pytest.raises(gpurt.InvalidArgument, match="reserved"):
        device.add_allocator_info(
            gpurt.OrtMemoryInfo("Spy", allocator_type=gpurt.OrtAllocatorType.ORT_ARENA_ALLOCATOR)
        )


def test_virtual_devices_need_the_suffix_and_no_policy_picks_them(spy):
    spy.overrides["get_supported_devices"] = lambda hardware: [spy.device(is_virtual="1")]
    assert register(spy) == []
    gpurt.unregister_execution_provider_library("spy")
    assert len(register(spy, "spy.virtual")) == 1
    options = gpurt.SessionOptions()
    options.set_provider_selection_policy(Policy.PREFER_NPU)
    assert gpurt.InferenceSession(MODEL.SerializeToString(), options).get_providers() == [CPU]
    gpurt.unregister_execution_provider_library("spy.virtual")


def test_devices_are_sorted_for_policies(spy):
    def offering(name, kind, vendor_id=0, **metadata):
        factory = spy.factory(name)
        hardware = gpurt.OrtHardwareDevice(kind, vendor_id, metadata=metadata)
        factory.get_supported_devices = lambda _: [gpurt.OrtEpDevice(hardware)]
        return factory

    spy.overrides["create_ep_factories"] = lambda: [
        offering("AnIntegratedGpu", Type.GPU, 7),
        offering("AnotherVendorsGpu", Type.GPU, Discrete="1"),
        offering("ZCpu", Type.CPU),
        offering(NAME, Type.NPU),
    ]
    register(spy)
    seen, options = [], gpurt.SessionOptions()
    options.set_provider_selection_policy_delegate(lambda devices, *_: seen.extend(devices) or devices[-1:])
    gpurt.InferenceSession(MODEL.SerializeToString(), options)
    order = list(dict.fromkeys(device.ep_name for device in seen))
    assert order == [NAME, CUDA, "AnotherVendorsGpu", "AnIntegratedGpu", "ZCpu", CPU]
    for policy, first in ((Policy.DEFAULT, []), (Policy.PREFER_GPU, [CUDA]), (Policy.MAX_EFFICIENCY, [NAME])):
        options.set_provider_selection_policy(policy)
        assert gpurt.InferenceSession(MODEL.SerializeToString(), options).get_providers() == [
            *first,
            "ZCpu",
            CPU,
        ]


def test_devices_of_one_provider_share_an_instance_and_its_options(spy):
    spy.overrides["get_supported_devices"] = lambda hardware: [spy.device(), spy.device()]
    created = []
    spy.overrides["create_ep"] = lambda devices, info: created.append((len(devices), info)) or spy.ep()
    options = gpurt.SessionOptions()
    options.add_provider_for_devices(register(spy), {"colour": 3})
    session = gpurt.InferenceSession(MODEL.SerializeToString(), options)
    ((count, info),) = created
    assert count == 2
    assert info.options == session.get_provider_options()[NAME] == {"speed": "low", "colour": "3"}
    assert info.config == {"ep.spyexecutionprovider.speed": "low", "ep.spyexecutionprovider.colour": "3"}
    assert_same(
        session.run(["y"], {"x": [1, 2]}),
        gpurt.InferenceSession(MODEL.SerializeToString()).run(None, {"x": [1, 2]}),
    )


def test_a_plugin_explains_an_incompatible_device(spy):
    spy.overrides["get_hardware_device_incompatibility_details"] = lambda device: plugins.Incompatibility(
        5, "old", 9
    )
    register(spy)
    details = gpurt.get_hardware_device_ep_incompatibility_details(NAME, gpurt.get_hardware_devices()[0])
    assert details == {"reasons_bitmask": 5, "notes": "old", "error_code": 9}


class TestTheKitOnTheExample(ProviderTests):
    library = Path(__file__).parents[2] / "docs/examples/plugin_provider.py"


def test_the_kit_fails_a_wrong_provider(spy):
    spy.overrides["compute"] = lambda state, inputs, context: [inputs[0]]
    with pytest.raises(AssertionError, match="z = Add"):
        ProviderTests().test_results_are_right_and_inputs_untouched(register(spy))
    spy.overrides["get_capability"] = lambda graph, support: None
    with pytest.raises(AssertionError, match="claims no node"):
        ProviderTests().test_threads_share_a_session(gpurt.get_ep_devices()[-1:])


def test_a_memory_cannot_take_another_providers_name(spy):
    device = spy.device()
    device.add_allocator_info(gpurt.OrtMemoryInfo("Cuda"))
    spy.overrides["get_supported_devices"] = lambda hardware: [device]
    with pytest.raises(gpurt.Fail, match="names its memory 'cuda'"):
        register(spy)


def test_every_factory_is_released_when_one_is_malformed(spy):
    spy.overrides["create_ep_factories"] = lambda: [spy.factory(7), spy.factory()]
    with pytest.raises(gpurt.Fail, match=r"EpFactory\.name is 7"):
        register(spy)
    assert spy.log.count("factory.release") == 2


def test_the_kit_catches_an_overflow(spy):
    spy.element_types = [np.float32, np.int32]
    with pytest.raises(AssertionError, match="int64"):
        ProviderTests().test_64_bit_integers_are_exact_or_refused(register(spy))
