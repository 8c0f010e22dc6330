"""Plugins compile through the hooks that CUDA uses."""

import os

import numpy as np
import onnx
import pytest

import gpurt
from gpurt import plugins
from tests.compiled.support import attributes_of, metadata_of, options_with
from tests.plugins.spy import NAME, Spy, claim_all, contents, on_device
from tests.support import parse_model

Compatibility = gpurt.OrtCompiledModelCompatibility
MODEL = parse_model("g (float[n] x) => (float[n] y) { a = Neg(x)  y = Abs(a) }").SerializeToString()


class Saver(Spy):
    """Its payload is the name of a numpy function."""

    def __init__(self):
        super().__init__()
        self.metadata, self.missing, self.infos = {}, set(), []
        self.overrides |= {"get_capability": self.claim, "compile": self.compile}

    def factory(self):
        factory = super().factory()
        self.add(factory, validate_compiled_model_compatibility_info=lambda *_: Compatibility(1))
        create = factory.create_ep
        factory.create_ep = lambda devices, info: self.infos.append(info) or create(devices, info)
        return factory

    def device(self):
        device = super().device()
        device.ep_metadata |= self.metadata
        return device

    def ep(self):
        return self.add(
            super().ep(),
            get_ep_context=lambda graph, compiled: plugins.EpContext(b"negative", {"notes": "mine"}),
            get_compiled_model_compatibility_info=lambda: "spy 1",
            get_weightless_support=lambda: "all",
            get_ep_context_data_callback_support=lambda: 3,
        )

    def add(self, role, **hooks):
        vars(role).update(
            {name: self.hook(name, hook) for name, hook in hooks.items() if name not in self.missing}
        )
        return role

    def claim(self, graph, support):
        claim_all(graph, support)
        for node in graph.nodes:
            if node.op_type == "EPContext" and node.attributes["source"] == NAME:
                support.add_nodes_to_fuse([node])

    def compile(self, graphs):
        (graph,) = graphs
        if graph.nodes[0].op_type != "EPContext":
            return [self.compute_info(graph)]
        function = getattr(np, bytes(graph.nodes[0].read_payload()).decode())
        return [
            self.role(
                "info",
                create_state=lambda context: None,
                compute=lambda _, arrays, context: [on_device(function(contents(arrays[0])), context)],
            )
        ]


@pytest.fixture
def saver():
    saver = Saver()
    yield saver
    gpurt.unregister_execution_provider_library("saver")


def options_for(saver, config=None):
    if NAME not in gpurt.get_all_providers():
        gpurt.register_execution_provider_library("saver", saver.library)
    options = options_with(config)
    options.add_provider(NAME, {})
    return options


def compile_embedded(saver, config=None):
    return gpurt.ModelCompiler(options_for(saver, config), MODEL, True).compile_to_bytes()


def assert_runs(saver, model, config=None):
    assert gpurt.InferenceSession(model, options_for(saver, config)).run(None, {"x": [1, -2]})[
        0
    ].tolist() == [1, 2]


def test_the_order_of_calls(saver):
    saver.metadata = {"weightless_support": "all"}
    compiled = compile_embedded(saver, {"ep.enable_weightless_mode": 2})
    watched = ["create_ep", "get_weightless_support", "get_capability", "compile", "get_ep_context"]
    watched += ["get_compiled_model_compatibility_info", "release_ep"]
    assert [name for name in saver.log if name in (*watched, "create_state")] == watched
    keys = (
        "ep.context_enable",
        "session.compile_only",
        "session.disable_model_compile",
        "ep.enable_weightless",
    )
    assert [saver.infos[0].config[key] for key in keys] == ["1", "1", "0", "1"]
    model = onnx.load_from_string(compiled)
    assert [node.op_type for node in model.graph.node] == ["EPContext", "Abs"]
    assert attributes_of(model)["notes"] == b"mine"
    assert metadata_of(model)[f"ep_compatibility_info.{NAME}"] == "spy 1"

    saver.log.clear()
    assert_runs(saver, compiled, {"session.disable_model_compile": 1})
    watched = [
        "validate_compiled_model_compatibility_info",
        "create_ep",
        "get_capability",
        "compile",
        "create_state",
    ]
    assert [name for name in saver.log if name in watched] == watched


def test_a_payload_that_is_not_saved_again_is_carried_over(saver, tmp_path):
    compiled = compile_embedded(saver)
    saver.overrides["get_ep_context"] = lambda graph, compiled: None
    gpurt.ModelCompiler(options_for(saver), compiled).compile_to_file(tmp_path / "out.onnx")
    assert len(os.listdir(tmp_path)) == 2
    assert_runs(saver, tmp_path / "out.onnx")


def test_every_load_asks_the_factory(saver):
    compiled, hook = compile_embedded(saver), "validate_compiled_model_compatibility_info"
    saver.overrides[hook] = lambda devices, info: Compatibility.EP_SUPPORTED_PREFER_RECOMPILATION
    with pytest.warns(UserWarning, match="compiled again"):
        assert_runs(saver, compiled)
    for answer in (
        lambda *_: plugins.Verdict(Compatibility.EP_UNSUPPORTED, "too old"),
        lambda *_: 1 / 0,
        lambda *_: 9,
    ):
        saver.overrides[hook] = answer
        with pytest.raises(gpurt.Fail, match=r"too old|division by zero|returned 9"):
            assert_runs(saver, compiled)


@pytest.mark.parametrize(
    ("metadata", "answer", "mode", "error"),
    [
        ({}, "all", 2, RuntimeError),
        ({"weightless_support": "all"}, "all", 1, RuntimeError),
        ({"weightless_support": "all_or_external_only"}, "all", 2, RuntimeError),
        ({"weightless_support": "all"}, "external_only", 2, gpurt.EPFail),
        ({"weightless_support": "all"}, None, 2, gpurt.errors.NotImplemented),
        (
            {"weightless_support": "none", "weightless_supported_modes": "all_or_external_only"},
            "all",
            2,
            None,
        ),
        ({"weightless_support": "external_only"}, "external_only", 1, None),
    ],
)
def test_weightless_support(saver, metadata, answer, mode, error):
    saver.metadata, saver.missing = metadata, set() if answer else {"get_weightless_support"}
    saver.overrides["get_weightless_support"] = lambda: answer
    config = {"ep.enable_weightless_mode": mode}
    if error is None:
        assert metadata_of(onnx.load_from_string(compile_embedded(saver, config)))["weightless_mode"] == str(
            mode
        )
        return
    with pytest.raises(error):
        compile_embedded(saver, config)
    assert ("create_ep" in saver.log) == (error is not RuntimeError)


@pytest.mark.parametrize(
    ("bits", "version", "reads", "writes"),
    [(3, 32, 1, 1), (1, 32, 1, 0), (2, 32, 0, 1), (7, 32, 0, 0), (3, 30, 0, 1)],
)
def test_callback_support(saver, tmp_path, bits, version, reads, writes):
    gpurt.ModelCompiler(options_for(saver), MODEL).compile_to_file(tmp_path / "out.onnx")
    saver.overrides["get_ep_context_data_callback_support"] = lambda: bits

    def works(action):
        try:
            action()
        except gpurt.Fail as error:
            assert "callback" in str(error)
            return False
        return True

    compiler = gpurt.ModelCompiler(options_for(saver), MODEL)
    compiler.set_ep_context_data_write_func(lambda name, data: None)
    assert works(compiler.compile_to_bytes) == writes
    assert saver.infos[-1].ep_context_config.write is not None
    saver.versions["ep"] = version
    options = options_for(saver)
    options.set_ep_context_data_read_func(
        lambda name, buffer: (buffer.allocate(8), buffer.write(b"negative")), 8
    )
    assert works(lambda: gpurt.InferenceSession(tmp_path / "out.onnx", options)) == reads
