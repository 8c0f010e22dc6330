"""The experimental functions. Each takes its object first, and returns what C would write to a pointer."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from gpurt.api.compiler import ModelCompiler
from gpurt.api.experimental import experimental, get_experimental_function, get_experimental_function_names
from gpurt.api.handles import Handle
from gpurt.api.options import SessionOptions
from gpurt.api.packages import ModelPackageComponentContext, ModelPackageContext, ModelPackageOptions
from gpurt.api.session import InferenceSession
from gpurt.ep.callbacks import Callback, EpContextConfig
from gpurt.ep.provider import EpInfo
from gpurt.package.editor import StrPath

__all__ = ["get_experimental_function", "get_experimental_function_names"]

_packages = experimental("OrtModelPackageApi", since=28)
_package = experimental("OrtModelPackageApi_ModelPackage", since=28)
_component = experimental("OrtModelPackageApi_ModelPackageComponent", since=28)
_config = experimental("OrtEpApi_EpContextConfig", since=28)


class EpContextConfigHandle(Handle[EpContextConfig]):
    """A snapshot of the payload read and write callbacks, each with its state."""


@experimental("OrtApi", since=28)
def experimental_api_test() -> int:
    """Returns a fixed number, so that callers can test their lookup. It is never retired."""
    return 12345


@_packages
def create_model_package_options_from_session_options(options: SessionOptions) -> ModelPackageOptions:
    return ModelPackageOptions(options)


@_packages
def release_model_package_options(options: ModelPackageOptions | None) -> None:
    _release(options, ModelPackageOptions)


@_packages
def create_model_package_context(package_root: StrPath) -> ModelPackageContext:
    return ModelPackageContext(package_root)


@_packages
def release_model_package_context(context: ModelPackageContext | None) -> None:
    _release(context, ModelPackageContext)


@_packages
def select_component(
    context: ModelPackageContext, component_name: str, options: ModelPackageOptions
) -> ModelPackageComponentContext:
    return context.select_component(component_name, options)


@_packages
def release_model_package_component_context(component: ModelPackageComponentContext | None) -> None:
    _release(component, ModelPackageComponentContext)


@_packages
def create_session(
    component: ModelPackageComponentContext, options: SessionOptions | None = None
) -> InferenceSession:
    return component.create_session(options)


@_package
def get_schema_version(context: ModelPackageContext) -> int:
    return context.get_schema_version()


@_package
def get_component_count(context: ModelPackageContext) -> int:
    return context.get_component_count()


@_package
def get_component_names(context: ModelPackageContext) -> list[str]:
    return context.get_component_names()


@_package
def get_variant_count(context: ModelPackageContext, component_name: str) -> int:
    return context.get_variant_count(component_name)


@_package
def get_variant_names(context: ModelPackageContext, component_name: str) -> list[str]:
    return context.get_variant_names(component_name)


@_package
def get_variant_ep_name(context: ModelPackageContext, component_name: str, variant_name: str) -> str | None:
    return context.get_variant_ep_name(component_name, variant_name)


@_package
def resolve_string_ref(
    context: ModelPackageContext,
    string_ref: StrPath,
    base_dir: StrPath | None = None,
    must_exist: bool = False,
) -> str:
    return context.resolve_string_ref(string_ref, base_dir, must_exist)


@_component
def get_selected_variant_name(component: ModelPackageComponentContext) -> str:
    return component.get_selected_variant_name()


@_component
def get_selected_variant_folder_path(component: ModelPackageComponentContext) -> str:
    return component.get_selected_variant_folder_path()


@experimental("OrtApi_SessionOptions", since=28)
def set_ep_context_data_read_func(
    options: SessionOptions, read_func: Callable[..., Any] | None, state: object = None
) -> None:
    """Sets `read_func(state, name, allocate)`, which returns a payload. None clears it."""
    options.ep_context_config = replace(options.ep_context_config, read=_checked_callback(read_func, state))


@experimental("OrtCompileApi_ModelCompilationOptions", since=28)
def set_ep_context_data_write_func(
    compiler: ModelCompiler, write_func: Callable[..., Any] | None, state: object = None
) -> None:
    """Sets `write_func(state, name, data)`, which stores a payload. None clears it."""
    options = compiler.options
    options.ep_context_config = replace(options.ep_context_config, write=_checked_callback(write_func, state))


@experimental("OrtEpApi_SessionOptions", since=28)
def get_ep_context_config(options: SessionOptions | EpInfo) -> EpContextConfigHandle:
    return EpContextConfigHandle(options.ep_context_config)


@experimental("OrtEpApi", since=28)
def release_ep_context_config(config: EpContextConfigHandle | None) -> None:
    _release(config, EpContextConfigHandle)


@_config
def get_ep_context_data_read_func(config: EpContextConfigHandle) -> tuple[Callable[..., Any] | None, Any]:
    return config._contents.read or (None, None)


@_config
def get_ep_context_data_write_func(config: EpContextConfigHandle) -> tuple[Callable[..., Any] | None, Any]:
    return config._contents.write or (None, None)


def _checked_callback(function: Callable[..., Any] | None, state: object) -> Callback | None:
    if function is not None and not callable(function):
        raise TypeError(f"a callback must be callable or None, not {function!r}")
    return None if function is None else Callback(function, state)


def _release(handle: Handle[Any] | None, kind: type) -> None:
    if handle is not None:
        if not isinstance(handle, kind):
            raise TypeError(f"this releases a {kind.__name__}, and not a {type(handle).__name__}")
        handle._release()
