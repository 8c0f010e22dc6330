"""Strict JSON, and the keys that each level of a package may have."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from gpurt.package.errors import InvalidPackage, NotInPackage, PackageError

Json: TypeAlias = dict[str, Any]

MANIFEST_FILE, COMPONENT_FILE = "manifest.json", "component.json"
MAJOR, MINOR = 1, 0
LAYOUTS = ("portable", "installed")

_VERSION = re.compile(r"([0-9]{1,9})(?:\.([0-9]{1,9}))?")
_KINDS: dict[type, str] = {str: "a string", dict: "an object", list: "an array"}


@dataclass(frozen=True)
class JsonLocation:
    """A file and a path of keys inside it, for error messages."""

    file: Path | str
    keys: tuple[str, ...] = ()

    def __truediv__(self, key: str) -> "JsonLocation":
        return JsonLocation(self.file, (*self.keys, key))

    def __str__(self) -> str:
        return f"{self.file}: {'.'.join(map(repr, self.keys))}" if self.keys else str(self.file)


@dataclass(frozen=True)
class ObjectSchema:
    """The keys that a JSON object may have, with their types."""

    kinds: Mapping[str, type]
    required: tuple[str, ...] = ()

    def check(self, body: object, place: JsonLocation, *, strict: bool) -> Json:
        """Returns `body` if it fits this schema, and raises if not. `strict` refuses unknown keys."""
        checked = expect_object(body, place)
        for key in self.required:
            if key not in checked:
                raise InvalidPackage(f"{place} lacks the key {key!r}")
        for key, value in checked.items():
            if key in self.kinds:
                expect(value, self.kinds[key], place / key)
            elif strict:
                raise InvalidPackage(f"{place} has the unknown key {key!r}")
        return checked


MANIFEST = ObjectSchema(
    {
        "schema_version": object,
        "components": dict,
        "layout": str,
        "shared_assets": dict,
        "package_name": str,
        "package_version": str,
        "description": str,
        "additional_metadata": object,
    },
    required=("schema_version", "components"),
)
COMPONENT = ObjectSchema(
    {"variants": dict, "component_name": str, "additional_metadata": object}, required=("variants",)
)
VARIANT = ObjectSchema(
    {
        "variant_directory": str,
        "ep": str,
        "device": str,
        "compatibility_string": str,
        "executor_info": dict,
        "additional_metadata": object,
    }
)


def new_manifest(components: Json) -> Json:
    return {"schema_version": f"{MAJOR}.{MINOR}", "layout": "portable", "components": components}


def expect(value: object, kind: type, place: JsonLocation) -> None:
    if not isinstance(value, kind):
        raise InvalidPackage(f"{place} must be {_KINDS[kind]}, not {compact(value):.60}")


def expect_object(value: Any, place: JsonLocation) -> Json:
    expect(value, dict, place)
    checked: Json = value
    return checked


def version_of(manifest: object, place: JsonLocation) -> tuple[int, int]:
    """Returns a manifest's schema version as (major, minor), and raises if it is unsupported."""
    written = MANIFEST.check(manifest, place, strict=False)["schema_version"]
    found = _VERSION.fullmatch(str(written)) if isinstance(written, str | int) else None
    if found is None:
        raise InvalidPackage(f'{place / "schema_version"} must be like "1.0", not {compact(written):.60}')
    if int(found[1]) != MAJOR:
        raise InvalidPackage(f"{place / 'schema_version'} is {written}, and gpurt reads only version {MAJOR}")
    return MAJOR, int(found[2] or 0)


def read(path: Path) -> Any:
    try:
        if not path.is_file():  # reading a pipe would never end
            raise NotInPackage(f"{path} {'is not a file' if path.exists() else 'does not exist'}")
        data = path.read_bytes()
    except NotInPackage:
        raise
    except OSError as error:
        raise PackageError(f"cannot read {path}: {error.strerror}") from error
    return parse(data, JsonLocation(path))


def parse(text: str | bytes, place: JsonLocation) -> Any:
    try:
        value = json.loads(text.decode("utf-8-sig") if isinstance(text, bytes) else text)
        compact(value).encode()  # Python reads NaN and half a surrogate pair, which strict JSON cannot hold
    except (ValueError, RecursionError) as error:
        raise InvalidPackage(f"{place} is not strict JSON in UTF-8: {error}") from None
    return value


def encode(value: object) -> bytes:
    return json.dumps(value, ensure_ascii=False, allow_nan=False, indent=2).encode() + b"\n"


def compact(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
