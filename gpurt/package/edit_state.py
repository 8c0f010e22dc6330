"""A package's description while it is being edited: plain JSON, and the assets to add or remove."""

import dataclasses
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from gpurt.package import reader, schema
from gpurt.package.errors import NotInPackage
from gpurt.package.references import PathResolver
from gpurt.package.schema import Json, JsonLocation


@dataclass
class EditableComponent:
    body: Json
    directory: Path
    file: Path | None = None  # None if the body is in the manifest


@dataclass
class EditablePackage:
    """The in-memory state of a `ModelPackage`: its JSON, and its pending asset changes."""

    manifest: Json
    resolver: PathResolver  # until the first commit, its root is the working directory
    is_saved: bool = False
    strict: bool = True
    components: dict[str, EditableComponent] = field(default_factory=dict)
    new_assets: set[str] = field(default_factory=set)  # to copy in from where the resolver finds them
    removed_assets: set[str] = field(default_factory=set)

    @classmethod
    def empty(cls) -> "EditablePackage":
        return cls(schema.new_manifest({}), PathResolver(Path.cwd()))

    @classmethod
    def of(cls, package: reader.ParsedPackage) -> "EditablePackage":
        components = {
            name: EditableComponent(each.body, each.directory, each.file)
            for name, each in package.components.items()
        }
        return cls(package.manifest, package.resolver, True, package.is_strict, components)

    def component(self, name: str) -> EditableComponent:
        if name not in self.components:
            raise NotInPackage(f"the package has no component {name!r}")
        return self.components[name]

    def variant(self, component: str, name: str) -> Json:
        variants: dict[str, Json] = self.component(component).body["variants"]
        if name not in variants:
            raise NotInPackage(f"the component {component!r} has no variant {name!r}")
        return variants[name]

    def directory_of(self, component: str, name: str) -> Path:
        base, place = self.component(component).directory, JsonLocation(f"the variant {name!r}")
        return reader.variant_directory(name, self.variant(component, name), place, self.resolver, base)

    def existing_directory_of(self, component: str, name: str) -> Path | None:
        """Returns a variant's directory if it exists. Before the first commit it must be named."""
        directory = self.directory_of(component, name)
        is_own = self.is_saved or "variant_directory" in self.variant(component, name)
        return directory if is_own and os.path.isdir(directory) else None

    def variant_names(self) -> Iterator[tuple[str, str]]:
        return ((owner, name) for owner, each in self.components.items() for name in each.body["variants"])

    def mark_committed(self, manifest: Json, root: Path) -> None:
        """Updates this state to match the manifest that a commit has written at `root`."""
        old_root = self.resolver.root
        self.resolver = dataclasses.replace(self.resolver, root=root, assets={})
        self.resolver.assets.update(reader.find_assets(manifest, self.resolver))
        for name, entry in manifest["components"].items():
            component = self.components[name]
            if not isinstance(entry, str):
                self.components[name] = EditableComponent(entry, root)
            elif component.file and component.file.is_relative_to(old_root):
                component.file = root / component.file.relative_to(old_root)
                component.directory = component.file.parent
        self.manifest, self.is_saved, self.new_assets, self.removed_assets = manifest, True, set(), set()

    def summary(self) -> Json:
        """Returns the description of the package that `ModelPackage.get_info` shows."""
        major, minor = schema.version_of(self.manifest, JsonLocation("the manifest"))
        return {
            "schema_version_major": major,
            "schema_version_minor": minor,
            **{key: self.manifest.get(key) for key in ("package_name", "package_version", "description")},
            "layout": self.manifest.get("layout", "portable"),
            "additional_metadata_json": _metadata_json(self.manifest),
            "components": [
                {
                    "name": owner,
                    "additional_metadata_json": _metadata_json(component.body),
                    "variants": [self._variant_summary(owner, name) for name in component.body["variants"]],
                }
                for owner, component in self.components.items()
            ],
            "shared_assets": [
                {"uri": uri, "resolved_path": str(path)} for uri, path in self.resolver.assets.items()
            ],
        }

    def _variant_summary(self, component: str, name: str) -> Json:
        body, directory = self.variant(component, name), self.existing_directory_of(component, name)

        def text_of(info: Json | str) -> str:
            if isinstance(info, dict):
                return schema.compact(info)
            base = self.directory_of(component, name)
            file = self.resolver.resolve(info, JsonLocation(f"the variant {name!r}"), base)
            return schema.compact(schema.read(file)) if self.is_saved and file.is_file() else ""

        return {
            "name": name,
            "variant_directory": directory and str(directory),
            **{key: body.get(key) for key in ("ep", "device", "compatibility_string")},
            "additional_metadata_json": _metadata_json(body),
            "executor_info": {key: text_of(info) for key, info in body.get("executor_info", {}).items()},
        }


def _metadata_json(body: Json) -> str | None:
    return schema.compact(body["additional_metadata"]) if "additional_metadata" in body else None
