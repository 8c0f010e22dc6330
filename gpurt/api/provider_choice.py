"""Resolves the `providers` argument, the session options and the policy into one ordered list."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import onnx_ir as ir

from gpurt import errors
from gpurt.api.metadata import ModelMetadata
from gpurt.api.options import SessionOptions, as_strings
from gpurt.ep.devices import CPU, CUDA
from gpurt.providers import selection
from gpurt.providers.selection import OrtExecutionProviderDevicePolicy, ProviderChoice
from gpurt.session.partition import DISABLE_CPU_FALLBACK

ProviderList: TypeAlias = Sequence[str | tuple[str, Mapping[str, Any]]]
ProviderOptions: TypeAlias = Sequence[Mapping[str, Any]]


def choose_providers(
    providers: ProviderList | None,
    provider_options: ProviderOptions | None,
    options: SessionOptions,
    model: ir.Model,
) -> list[ProviderChoice]:
    """Returns the requested providers that work here, with the CPU as the last resort."""
    chosen = usable_providers(providers, provider_options, options, model)
    return chosen if any(choice.name == CPU for choice in chosen) else [*chosen, _cpu_choice(options)]


def usable_providers(
    providers: ProviderList | None,
    provider_options: ProviderOptions | None,
    options: SessionOptions,
    model: ir.Model | None,
) -> list[ProviderChoice]:
    """Returns the requested providers that work here, or else the CPU.

    The request is the `providers` argument, else those added to the options, else the policy, else CUDA and
    the CPU.
    """
    requested = parse_provider_list(providers or (), provider_options)
    named = list(requested) or [choice.name for choice in options.choices]
    if options.config.get(DISABLE_CPU_FALLBACK) == "1" and CPU in named:
        raise errors.InvalidArgument(f"{CPU} is requested, but {DISABLE_CPU_FALLBACK} forbids it")
    choices: Sequence[ProviderChoice | None]
    if requested:
        if options.has_providers():
            warnings.warn(
                "the providers argument replaces the providers in the session options", stacklevel=5
            )
        choices = [_choice_by_name(name, given, options) for name, given in requested.items()]
    elif options.choices:
        if len(set(named)) < len(named):
            raise errors.Fail(f"a provider is added to the session options twice: {', '.join(named)}")
        choices = options.choices
    elif isinstance(options.policy, OrtExecutionProviderDevicePolicy):
        choices = selection.by_policy(options.policy)
    elif options.policy is not None:
        metadata = {} if model is None else _metadata_for_delegate(model)
        choices = selection.by_delegate(options.policy, metadata)
    else:
        cuda = _choice_by_name(CUDA, {}, options) if CUDA in selection.available_names() else None
        choices = [cuda, _cpu_choice(options)]
    return [choice for choice in choices if choice is not None] or [_cpu_choice(options)]


def _choice_by_name(name: str, given: Mapping[str, str], options: SessionOptions) -> ProviderChoice | None:
    return selection.by_name(name, selection.options_in(options.config, name) | dict(given))


def _cpu_choice(options: SessionOptions) -> ProviderChoice:
    choice = _choice_by_name(CPU, {}, options)
    assert choice is not None
    return choice


def parse_provider_list(
    providers: ProviderList, provider_options: ProviderOptions | None
) -> dict[str, dict[str, str]]:
    """Validates the `providers` and `provider_options` arguments, and returns options by name."""
    if isinstance(providers, str):
        raise ValueError(f"providers must be a list, such as [{providers!r}]")
    if isinstance(provider_options, Mapping) and provider_options:
        raise ValueError(
            f"provider_options is a list with a dict for each provider, such as [{provider_options}]"
        )
    if provider_options is not None:
        if len(provider_options) != len(providers) or not all(isinstance(name, str) for name in providers):
            raise ValueError("provider_options needs a list of provider names of the same length")
        providers = list(zip(map(str, providers), provider_options, strict=True))
    requested: dict[str, dict[str, str]] = {}
    for entry in providers:
        match (entry, {}) if isinstance(entry, str) else entry:
            case (str() as name, Mapping() as options):
                requested.setdefault(name, as_strings(options))
            case _:
                raise ValueError(
                    f"a provider is a name or a (name, options) pair, not {entry!r}; write "
                    f"providers=[({CUDA!r}, {{...}}), {CPU!r}]"
                )
    return requested


def _metadata_for_delegate(model: ir.Model) -> dict[str, str]:
    metadata = ModelMetadata.of(model)
    return {
        "producer_name": metadata.producer_name,
        "producer_version": model.producer_version or "",
        "domain": metadata.domain,
        "model_version": str(metadata.version),
        "doc_string": metadata.description,
        "graph_name": metadata.graph_name,
        "graph_description": metadata.graph_description,
        **metadata.custom_metadata_map,
    }
