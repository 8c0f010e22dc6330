import inspect
import os

import pytest

import gpurt
from gpurt.api import experimental
from gpurt.api.experimental_functions import experimental_api_test
from tests.support import CUDA
from tests.support.packages import addend_of, adder, variant, write_package

# A line here never changes. A new signature takes a new name, and a removed name moves to RETIRED.
PUBLISHED = {
    f"{prefix}_{function}_SinceV28": parameters
    for prefix, functions in {
        "OrtApi": {"ExperimentalApiTest": ""},
        "OrtModelPackageApi": {
            "CreateModelPackageOptionsFromSessionOptions": "options",
            "ReleaseModelPackageOptions": "options",
            "CreateModelPackageContext": "package_root",
            "ReleaseModelPackageContext": "context",
            "SelectComponent": "context, component_name, options",
            "ReleaseModelPackageComponentContext": "component",
            "CreateSession": "component, options=None",
        },
        "OrtModelPackageApi_ModelPackage": {
            "GetSchemaVersion": "context",
            "GetComponentCount": "context",
            "GetComponentNames": "context",
            "GetVariantCount": "context, component_name",
            "GetVariantNames": "context, component_name",
            "GetVariantEpName": "context, component_name, variant_name",
            "ResolveStringRef": "context, string_ref, base_dir=None, must_exist=False",
        },
        "OrtModelPackageApi_ModelPackageComponent": {
            "GetSelectedVariantName": "component",
            "GetSelectedVariantFolderPath": "component",
        },
        "OrtApi_SessionOptions": {"SetEpContextDataReadFunc": "options, read_func, state=None"},
        "OrtCompileApi_ModelCompilationOptions": {
            "SetEpContextDataWriteFunc": "compiler, write_func, state=None"
        },
        "OrtEpApi": {"SessionOptions_GetEpContextConfig": "options", "ReleaseEpContextConfig": "config"},
        "OrtEpApi_EpContextConfig": {
            "GetEpContextDataReadFunc": "config",
            "GetEpContextDataWriteFunc": "config",
        },
    }.items()
    for function, parameters in functions.items()
}
RETIRED = set()


def test_published_names_keep_their_signatures():
    def parameters(name):
        declared = inspect.signature(gpurt.get_experimental_function(name)).parameters.values()
        return ", ".join(str(each.replace(annotation=each.empty)) for each in declared)

    assert {name: parameters(name) for name in gpurt.get_experimental_function_names()} == PUBLISHED
    assert experimental.RETIRED == RETIRED


def test_lookup_is_exact():
    assert gpurt.get_experimental_function("OrtApi_ExperimentalApiTest_SinceV28")() == 12345
    wrong = [
        "OrtApi_ExperimentalApiTest",
        "OrtApi_ExperimentalApiTest_SinceV32",
        "ortapi_experimentalapitest_sincev28",
    ]
    assert [gpurt.get_experimental_function(name) for name in (*wrong, "", None)] == [None] * 5


@pytest.mark.parametrize("since", [28, 29, 33], ids=["taken", "retired", "future"])
def test_a_name_cannot_be_declared_twice_revived_or_postdated(monkeypatch, since):
    monkeypatch.setattr(experimental, "RETIRED", {"OrtApi_ExperimentalApiTest_SinceV29"})
    with pytest.raises(ValueError, match=f"SinceV{since}"):
        experimental.experimental("OrtApi", since=since)(experimental_api_test)


def test_from_compiling_to_running_through_the_names_alone(tmp_path):
    api = {
        name.removesuffix("_SinceV28").rpartition("_")[2]: gpurt.get_experimental_function(name)
        for name in PUBLISHED
    }
    take = api.pop  # each is used, as the last line checks
    assert take("ExperimentalApiTest")() == 12345
    vault, options = {}, gpurt.SessionOptions()
    options.add_provider(CUDA, {})
    compiler = gpurt.ModelCompiler(options, adder(3).SerializeToString())
    take("SetEpContextDataWriteFunc")(compiler, dict.__setitem__, vault)
    (tmp_path / "a").mkdir()
    compiler.compile_to_file(tmp_path / "a/model.onnx")
    assert (len(vault), os.listdir(tmp_path / "a")) == (1, ["model.onnx"])
    write_package(tmp_path, {"b": variant(), "a": variant(ep=CUDA)}, models=False)

    def read(state, name, allocate):
        buffer = allocate(len(state[name]))
        buffer[:] = state[name]
        return buffer

    set_read, get_config = take("SetEpContextDataReadFunc"), take("GetEpContextConfig")
    set_read(options, read, vault)
    selecting = take("CreateModelPackageOptionsFromSessionOptions")(options)
    config, get_read = get_config(options), take("GetEpContextDataReadFunc")
    set_read(options, None, vault)
    assert (get_read(config), get_read(get_config(options))) == ((read, vault), (None, None))
    assert take("GetEpContextDataWriteFunc")(get_config(compiler.options)) == (dict.__setitem__, vault)

    context = take("CreateModelPackageContext")(tmp_path)
    assert (take("GetSchemaVersion")(context), take("GetComponentCount")(context)) == (1, 1)
    assert (take("GetComponentNames")(context), take("GetVariantCount")(context, "m")) == (["m"], 2)
    assert take("GetVariantNames")(context, "m") == ["b", "a"]
    assert take("GetVariantEpName")(context, "m", "a") == CUDA
    assert take("ResolveStringRef")(context, "a", None, True) == str(tmp_path / "a")
    select, create_session = take("SelectComponent"), take("CreateSession")
    component = select(context, "m", selecting)

    def release(name, handle, use):
        function = take(name)
        for each in (None, handle, handle):
            function(each)
        with pytest.raises(RuntimeError, match="released"):
            use()

    release("ReleaseEpContextConfig", config, lambda: get_read(config))
    release("ReleaseModelPackageOptions", selecting, lambda: select(context, "m", selecting))
    release("ReleaseModelPackageContext", context, context.get_component_names)
    assert take("GetSelectedVariantName")(component) == "a"
    assert take("GetSelectedVariantFolderPath")(component) == str(tmp_path / "a")
    session = create_session(component)
    release("ReleaseModelPackageComponentContext", component, lambda: create_session(component))
    assert (addend_of(session), api) == (3, {})
