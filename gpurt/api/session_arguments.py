"""A session's constructor arguments, from which unpickling makes the session again."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gpurt.api.compiler import CONTEXT_ENABLE
from gpurt.api.options import SessionOptions, check_picklable
from gpurt.api.package_variant import PackagedModel
from gpurt.api.provider_choice import ProviderList, ProviderOptions, parse_provider_list
from gpurt.graph import ModelSource
from gpurt.graph.files import WEIGHTS_FOLDER


@dataclass(frozen=True)
class SessionArguments:
    """A session's model, options and requested providers, among which each machine chooses anew."""

    source: ModelSource
    options: SessionOptions
    providers: tuple[tuple[str, dict[str, str]], ...] = ()

    @classmethod
    def of(cls, source: Path | bytes | PackagedModel, options: SessionOptions) -> "SessionArguments":
        if isinstance(source, PackagedModel):
            return cls(replace(source, options=_options_for_copy(source.options)), options)
        return cls(source if isinstance(source, bytes) else source.absolute(), _options_for_copy(options))

    def with_providers(
        self, providers: ProviderList | None, provider_options: ProviderOptions | None
    ) -> "SessionArguments":
        return replace(self, providers=tuple(parse_provider_list(providers or (), provider_options).items()))

    def __getstate__(self) -> dict[str, Any]:
        for _, options in self.providers:
            check_picklable(options)
        return vars(self)


def _options_for_copy(given: SessionOptions) -> SessionOptions:
    """Returns options for an unpickled session: they write no model, and hold absolute paths."""
    options = given.snapshot()
    options.optimized_model_filepath = ""
    options.config.pop(CONTEXT_ENABLE, None)
    if folder := options.config.get(WEIGHTS_FOLDER):
        options.config[WEIGHTS_FOLDER] = os.path.abspath(folder)
    return options
