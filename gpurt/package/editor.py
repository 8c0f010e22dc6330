"""ModelPackage: creates and edits packages."""

import dataclasses
import enum
import os
import shutil
from pathlib import Path
from typing import Any, Self, TypeAlias

from gpurt.package import assets, commit, reader, schema
from gpurt.package.edit_state import EditableComponent, EditablePackage
from gpurt.package.errors import InvalidPackage, NotInPackage, PackageError
from gpurt.package.references import asset_folder
from gpurt.package.schema import Json, JsonLocation

StrPath: TypeAlias = str | os.PathLike[str]


class ModelPackageWriteMode(enum.IntEnum):
    PRESERVE = 0
    DENSE = 1  # every component goes into the manifest


class ModelPackage:
    """Creates or edits a package. Edits stay in memory until `commit`, and JSON is passed as text."""

    def __init__(self) -> None:
        self._open_state: EditablePackage | None = EditablePackage.empty()
        self._removed_directories: set[Path] = set()

    @classmethod
    def open(
        cls,
        package_root: StrPath,
        allow_external_paths: bool = False,
        follow_symlinks: bool = True,  # links are always followed, or a path could leave unseen
        strict_unknown_fields: bool = True,
    ) -> Self:
        read = reader.read_package(
            package_root,
            allow_external_paths=allow_external_paths,
            ignore_layout=allow_external_paths,
            strict=strict_unknown_fields,
        )
        package = cls()
        package._open_state = EditablePackage.of(read)
        return package

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._open_state = None

    def set_metadata(
        self, name: str | None = None, version: str | None = None, description: str | None = None
    ) -> None:
        """Sets the package's labels. None leaves one as it is, and an empty string removes it."""
        manifest = self._state.manifest
        labels = {"package_name": name, "package_version": version, "description": description}
        for key, text in labels.items():
            if text == "":
                manifest.pop(key, None)
            elif text is not None:
                schema.expect(text, str, JsonLocation(key))
                manifest[key] = text

    def set_layout(self, layout: str) -> None:
        """Sets `portable` or `installed`. The latter is the caller's consent to paths outside the root."""
        state, is_portable = self._state, layout == "portable"
        if layout not in schema.LAYOUTS:
            raise InvalidPackage(f"the layout must be 'portable' or 'installed', not {layout!r}")
        state.manifest["layout"] = layout
        state.resolver = dataclasses.replace(
            state.resolver, is_portable=is_portable, allows_external=not is_portable
        )

    def set_component_inline(self, name: str, component_json: str) -> None:
        place = JsonLocation(f"the component {name!r}")
        body = schema.parse(component_json, place)
        self._set_component(name, EditableComponent(body, self._state.resolver.root), body, place)

    def set_component_external(self, name: str, path: StrPath) -> None:
        """Keeps a component in its own file: reads it, or starts an empty one for `commit` to write."""
        state, reference = self._state, os.fspath(path)
        if not state.is_saved:
            raise PackageError("an external component needs a root: commit the package to a folder first")
        file = reader.component_file(reference, JsonLocation(f"the component {name!r}"), state.resolver)
        body = schema.read(file) if file.exists() else {"variants": {}}
        self._set_component(name, EditableComponent(body, file.parent, file), reference, JsonLocation(file))

    def remove_component(self, name: str) -> None:
        if name in self._state.components:
            for variant in list(self._state.components[name].body["variants"]):
                self.remove_variant(name, variant)
            del self._state.components[name], self._state.manifest["components"][name]

    def set_variant(self, component_name: str, variant_name: str, variant_json: str) -> None:
        component = self._state.component(component_name)
        place = JsonLocation(f"the variant {variant_name!r}")
        body = schema.parse(variant_json, place)
        self._check_variant(variant_name, body, place, component.directory)
        component.body["variants"][variant_name] = body

    def remove_variant(self, component_name: str, variant_name: str) -> None:
        state = self._state
        if (component_name, variant_name) in state.variant_names():
            directory = state.existing_directory_of(component_name, variant_name)
            if directory and state.is_saved:
                self._removed_directories.add(directory)
            del state.component(component_name).body["variants"][variant_name]

    def set_variant_executor_info_inline(
        self, component_name: str, variant_name: str, namespace_key: str, info_json: str
    ) -> None:
        variant, place = self._state.variant(component_name, variant_name), JsonLocation("the executor info")
        info = schema.expect_object(schema.parse(info_json, place), place)
        variant.setdefault("executor_info", {})[namespace_key] = info

    def set_variant_executor_info_external(
        self, component_name: str, variant_name: str, namespace_key: str, path: StrPath
    ) -> None:
        """Points a variant's executor info at a file, which the caller must write."""
        state, reference = self._state, os.fspath(path)
        directory = state.directory_of(component_name, variant_name)
        state.resolver.resolve(reference, JsonLocation("the executor info"), directory)
        variant = state.variant(component_name, variant_name)
        variant.setdefault("executor_info", {})[namespace_key] = reference

    def remove_variant_executor_info(
        self, component_name: str, variant_name: str, namespace_key: str
    ) -> None:
        self._state.variant(component_name, variant_name).get("executor_info", {}).pop(namespace_key, None)

    def set_additional_metadata_json(
        self,
        scope: str,
        component_name: str | None = None,
        variant_name: str | None = None,
        json: str | None = None,
    ) -> None:
        """Sets the metadata of the manifest, a component or a variant. No `json` removes it."""
        match scope, component_name, variant_name:
            case "manifest", _, _:
                owner = self._state.manifest
            case "component", str(component), _:
                owner = self._state.component(component).body
            case "variant", str(component), str(variant):
                owner = self._state.variant(component, variant)
            case _:
                raise InvalidPackage(
                    f"the scope is 'manifest', or 'component' or 'variant' with its names, and not {scope!r} "
                    f"with {component_name!r} and {variant_name!r}"
                )
        if json is None:
            owner.pop("additional_metadata", None)
        else:
            owner["additional_metadata"] = schema.parse(json, JsonLocation("the metadata"))

    def add_shared_asset(
        self, source_dir: StrPath, expected_uri: str | None = None, copy_in: bool = True
    ) -> str:
        """Adds a folder as an asset, and returns its URI. With `copy_in`, `commit` copies it in."""
        state, folder = self._state, reader.real_root(source_dir)
        if not copy_in and state.manifest.get("layout") != "installed":
            raise PackageError("a portable package holds its assets, so copy_in must be true")
        uri = self.compute_directory_hash(folder)
        if expected_uri not in (None, uri):
            raise PackageError(f"{folder} hashes to {uri}, and not to {expected_uri}")
        self.remove_shared_asset(uri)
        state.removed_assets.discard(uri)
        state.resolver.assets[uri] = folder
        if copy_in:
            state.new_assets.add(uri)
        else:
            state.manifest.setdefault("shared_assets", {})[uri] = str(folder)
        return uri

    def remove_shared_asset(self, uri: str) -> None:
        """Removes an asset. `commit` deletes the package's own copy."""
        state = self._state
        if state.resolver.assets.pop(uri, None):
            state.removed_assets.add(uri)
        state.new_assets.discard(uri)
        state.manifest.get("shared_assets", {}).pop(uri, None)

    @staticmethod
    def compute_directory_hash(source_dir: StrPath) -> str:
        return assets.hash_files(assets.files_in(Path(source_dir)))

    def resolve_asset_uri(self, uri: str) -> str:
        if uri not in self._state.resolver.assets:
            raise NotInPackage(f"the package has no asset {uri!r}")
        return str(self._state.resolver.assets[uri])

    def resolve_string_ref(
        self, string_ref: StrPath, base_dir: StrPath | None = None, must_exist: bool = False
    ) -> str:
        return str(self._state.resolver.resolve_for_caller(string_ref, base_dir, must_exist))

    def get_component_json(self, component_name: str) -> str:
        return schema.compact(self._state.component(component_name).body)

    def get_variant_json(self, component_name: str, variant_name: str) -> str:
        return schema.compact(self._state.variant(component_name, variant_name))

    def get_info(self) -> dict[str, Any]:
        return self._state.summary()

    def commit(
        self, dest_root: StrPath | None = None, mode: ModelPackageWriteMode = ModelPackageWriteMode.PRESERVE
    ) -> None:
        """Saves the package in place, or into an empty or new folder, which becomes its root."""
        state, dense = self._state, ModelPackageWriteMode(mode) == ModelPackageWriteMode.DENSE
        if dest_root is not None:
            root = reader.real_root(dest_root)
            state.mark_committed(commit.commit_as(state, root, dense), root)
            self._removed_directories.clear()
        elif state.is_saved:
            state.mark_committed(commit.commit_in_place(state, dense), state.resolver.root)
        else:
            raise PackageError("the package has no root yet, so commit needs a dest_root")

    def prune(self) -> None:
        """Deletes the directories of removed variants, unless the package still keeps something in them."""
        state, root = self._state, self._state.resolver.root
        in_use = [state.directory_of(*names) for names in state.variant_names()]
        in_use += [each.file for each in state.components.values() if each.file]
        in_use += state.resolver.assets.values()
        in_use += (root / asset_folder(uri) for uri in state.removed_assets)
        for directory in sorted(self._removed_directories):
            is_shared = any(x.is_relative_to(directory) or directory.is_relative_to(x) for x in in_use)
            if root in directory.parents and directory.is_dir() and not is_shared:
                shutil.rmtree(directory)
        self._removed_directories.clear()

    @property
    def _state(self) -> EditablePackage:
        if self._open_state is None:
            raise ValueError("the package is closed")
        return self._open_state

    def _set_component(
        self, name: str, component: EditableComponent, entry: Json | str, place: JsonLocation
    ) -> None:
        schema.COMPONENT.check(component.body, place, strict=self._state.strict)
        for variant, body in component.body["variants"].items():
            self._check_variant(variant, body, place / "variants" / variant, component.directory)
        self._state.components[name], self._state.manifest["components"][name] = component, entry

    def _check_variant(self, name: str, value: object, place: JsonLocation, base: Path) -> None:
        body = schema.VARIANT.check(value, place, strict=self._state.strict)
        must_exist = "variant_directory" in body
        reader.variant_directory(name, body, place, self._state.resolver, base, must_exist=must_exist)
        for consumer, info in body.get("executor_info", {}).items():
            if not isinstance(info, str):
                schema.expect(info, dict, place / "executor_info" / consumer)
