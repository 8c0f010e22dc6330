"""Chat templates, which are a stranger's code and so run in jinja2's sandbox."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

import jinja2
import jinja2.ext
from jinja2.exceptions import SecurityError
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from gpurt.llm.errors import ModelError
from gpurt.llm.files import ModelFiles
from gpurt.llm.messages import Message


class ChatTemplate:
    def __init__(self, source: str, named_tokens: Mapping[str, str]) -> None:
        self.source = source
        self._named_tokens = named_tokens

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Mapping[str, Any]] | None = None,
        arguments: Mapping[str, Any] | None = None,
    ) -> str:
        """Returns the chat as the model was trained to see it, up to the start of the next reply."""
        fixed = {**self._named_tokens, "messages": messages, "tools": tools}
        defaults = {"add_generation_prompt": True, "documents": None}
        if taken := (arguments or {}).keys() & {*fixed, *_HELPERS}:
            raise ValueError(f"template_args cannot replace {min(taken)!r}")
        try:
            return self._template.render({**defaults, **(arguments or {}), **fixed})
        except _RefusalError as error:
            raise ValueError(f"the chat template refuses these messages: {error}") from None
        except Exception as error:  # a template can fail in any way that an expression can
            raise ModelError(f"the chat template failed: {error}") from error

    @property
    def string_literals(self) -> set[str]:
        """The strings in the template's expressions, and so all that it can look for in a message."""
        constants = self._template.environment.parse(self.source).find_all(jinja2.nodes.Const)
        return {each.value for each in constants if isinstance(each.value, str)}

    @cached_property
    def _template(self) -> jinja2.Template:
        """The template, compiled with transformers' whitespace rules and helpers."""
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        return environment.from_string(self.source, _HELPERS)


def read_template(
    files: ModelFiles, named_tokens: Mapping[str, str], name: str = "default"
) -> ChatTemplate | None:
    """Returns the model's one template, or the one with this name if it has several."""
    config = files.config("tokenizer_config.json")
    if files.has("chat_template.jinja"):
        path = files.fetch("chat_template.jinja")
        try:
            source = path.read_text("utf-8-sig")
        except UnicodeDecodeError as error:
            raise ModelError(f"{path} is not UTF-8 text: {error}") from error
    elif isinstance(named := config.values.get("chat_template"), list):
        matches = [entry for entry in named if isinstance(entry, dict) and entry.get("name") == name]
        source = str(matches[0].get("template", "")) if matches else ""
    elif isinstance(named, dict):
        source = config.section("chat_template").get(name, str, "")
    else:
        source = config.get("chat_template", str, "")
    return ChatTemplate(source, named_tokens) if source else None


class _RefusalError(Exception):
    pass


def _refuse(reason: str) -> NoReturn:
    raise _RefusalError(reason)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """The `tojson` filter, without jinja2's HTML escaping or the options that take a callable."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


class _DictBuilder:
    """Stands in for `dict`, whose unbound methods would let a template change any dictionary."""

    fromkeys = staticmethod(dict.fromkeys)

    def __call__(self, /, *args: Any, **kwargs: Any) -> dict[Any, Any]:
        return dict(*args, **kwargs)


class _PublicNamespace(Namespace):
    """A namespace that refuses private names, since jinja2 looks up hooks such as `__html__`."""

    def __setitem__(self, name: str, value: Any) -> None:
        if isinstance(name, str) and name.startswith("_"):
            raise SecurityError(f"a namespace cannot have the private name {name!r}")
        super().__setitem__(name, value)


def _new_namespace(*args: Any, **kwargs: Any) -> Namespace:
    namespace = _PublicNamespace()
    for name, value in dict(*args, **kwargs).items():
        namespace[name] = value
    return namespace


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks replies for training, and leaves the text alone. It is a scope of its own."""

    tags = {"generation"}  # noqa: RUF012 (jinja2 declares it so)

    def parse(self, parser: Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


_HELPERS: dict[str, Any] = {
    "raise_exception": _refuse,
    "strftime_now": lambda form: datetime.now().strftime(form),
    "dict": _DictBuilder(),
    "namespace": _new_namespace,
}
