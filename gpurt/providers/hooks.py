"""Every call into a plugin passes through here, for version checks, defaults and error messages."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

from gpurt import errors
from gpurt.ep.devices import CPU, CUDA
from gpurt.runtime.plugin_errors import OWN_ERRORS, blamed, blaming


class PluginHooks:
    """Calls the hooks of one plugin object. `role` is the interface that it implements."""

    def __init__(self, target: Any, role: type, plugin: str) -> None:
        self.target, self._role, self.plugin = target, role, plugin

    @functools.cached_property
    def version(self) -> int:
        version: int = self.attribute("ort_version_supported", int)
        return version

    def child(self, target: Any, role: type) -> "PluginHooks":
        """Wraps another object of the same plugin."""
        return PluginHooks(target, role, self.plugin)

    def culprit(self, name: str) -> str:
        """Returns a hook's full name, for error messages."""
        return f"{self.plugin}'s {self._role.__name__}.{name}"

    def attribute(self, name: str, kind: Any) -> Any:
        """Returns the object's attribute, or the interface's default, checked to be of type `kind`."""
        with blaming(self.culprit(name)):
            value = getattr(self.target, name, getattr(self._role, name, None))
        self.expect(name, isinstance(value, kind), f"is {value!r}, which is of the wrong type")
        return value

    def offers(self, name: str) -> bool:
        """Whether the plugin overrides the hook, and declares an API version that has it."""
        default, member = getattr(self._role, name), getattr(self.target, name, None)
        is_known = not hasattr(default, "since") or self.version >= default.since
        return is_known and member is not None and getattr(member, "__func__", None) is not default

    def call(self, name: str, *arguments: Any) -> Any:
        return self.bound(name)(*arguments)

    def call_for(self, name: str, kind: Any, *arguments: Any) -> Any:
        """Calls a hook, and checks that it returns a `kind`."""
        result = self.call(name, *arguments)
        self.expect(name, isinstance(result, kind), f"returned {result!r}")
        return result

    def bound(self, name: str) -> Callable[..., Any]:
        """Returns the hook, or its default, as a function whose errors name the plugin."""
        is_offered, culprit = self.offers(name), self.culprit(name)
        member = getattr(self.target if is_offered else self._role, name)
        first = () if is_offered else (self.target,)

        def call(*arguments: Any) -> Any:
            try:
                return member(*first, *arguments)
            except Exception as error:
                if isinstance(error, NotImplementedError) and not is_offered:
                    raise errors.Fail(f"{culprit} is needed, but is not defined") from None
                if self.plugin in (CPU, CUDA) and isinstance(error, OWN_ERRORS):
                    raise  # the hook's name means nothing to a user of the built-in providers
                raise blamed(error, culprit) from error

        return call

    def call_for_list(self, name: str, kind: Any, *arguments: Any) -> list[Any]:
        """Calls a hook, and checks that it returns a list of `kind`."""
        result = self.call(name, *arguments)
        fits = isinstance(result, list | tuple) and all(isinstance(item, kind) for item in result)
        self.expect(name, fits, f"returned {result!r}, and not a list of {kind.__name__}")
        return list(result)

    def release(self, name: str, *arguments: Any) -> None:
        """Calls a cleanup hook. A failure only warns, so that everything else is still released."""
        try:
            self.call(name, *arguments)
        except Exception as error:
            warnings.warn(str(error), stacklevel=2)

    def expect(self, name: str, condition: bool, problem: str) -> None:
        """Raises `Fail`, naming the hook and the `problem`, unless `condition` holds."""
        if not condition:
            raise errors.Fail(f"{self.culprit(name)} {problem}")
