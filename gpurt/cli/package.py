"""`gpurt package build | show | verify`."""

import argparse
import dataclasses
import os
from pathlib import Path
from typing import Any

import gpurt
from gpurt.cli.plugins import add_plugin_argument, load_plugins
from gpurt.cli.terminal import (
    CPU,
    PRECISIONS,
    CommandError,
    add_json_argument,
    print_json,
    print_table,
    printable,
)
from gpurt.wrong_files import onnx_files_in

_SOURCE = "an ONNX file, or anything that `gpurt generate` takes"
_LONE_COMPONENT = "model"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = "Build, show or verify a folder that holds a model for several kinds of hardware."
    actions = parser.add_subparsers(title="actions", metavar="ACTION", required=True)

    def add_action(run: Any, summary: str) -> Any:
        action = actions.add_parser(
            run.__name__, help=summary, description=f"{summary[0].upper()}{summary[1:]}."
        )
        action.set_defaults(run=run)
        add_plugin_argument(action)
        add_json_argument(action)
        return action.add_argument

    add = add_action(build, "write a package, with no GPU")
    add("model", nargs="?", help=_SOURCE)
    add("-o", "--output", required=True, metavar="FOLDER", help="new, empty, or a package to replace")
    repeated = {"action": "append", "default": []}
    add("--arch", **repeated, metavar="sm_NN", help="add a variant compiled for it; may be repeated")
    add("--component", **repeated, metavar="NAME=MODEL", help="in place of MODEL; may be repeated")
    add("--cpu-model", **repeated, metavar="[NAME=]MODEL", help="a source of its own for the CPU variant")
    add("--precision", choices=PRECISIONS, help="what a checkpoint is converted to (default: float16)")

    add_to_show = add_action(show, "list the variants, with the one that is picked and why")
    add_to_show("--as", dest="machine", metavar="sm_NN|cpu", help="answer for another machine")
    for add in (add_to_show, add_action(verify, "check every hash and payload, and load the CPU variant")):
        add("package", metavar="FOLDER")
        add("--allow-external-paths", action="store_true", help="trust it to name files outside its folder")


def build(arguments: argparse.Namespace) -> None:
    if (arguments.model is None) == (not arguments.component):
        raise CommandError("give either a MODEL, or --component NAME=MODEL for each of several")
    models = _parse_named_models(arguments.component, "--component") or {_LONE_COMPONENT: arguments.model}
    is_named = [entry.partition("=")[0] in models and "=" in entry for entry in arguments.cpu_model]
    if len(models) > 1 and not all(is_named):
        raise CommandError(f"--cpu-model takes NAME=MODEL, where NAME is one of {', '.join(models)}")
    entries = zip(arguments.cpu_model, is_named, strict=True)
    named_entries = [text if named else f"{min(models)}={text}" for text, named in entries]
    cpu_models = _parse_named_models(named_entries, "--cpu-model")
    for architecture in arguments.arch:
        gpurt.get_virtual_device(architecture)  # a mistake should show before a download, not after

    sources = {name: _package_source(model, arguments.precision, "cuda") for name, model in models.items()}
    for name, model in cpu_models.items():
        cpu = _package_source(model, None, "cpu")
        cpu = dataclasses.replace(cpu, files=cpu.files or sources[name].files)
        sources[name] = dataclasses.replace(sources[name], cpu=cpu)
    try:
        gpurt.build_package(sources, arguments.output, arguments.arch, progress=True)
    except OSError as error:  # that of a full disk names no file
        raise CommandError(
            f"cannot build {arguments.output}: {error}. Check that its folder can be written, and has room"
        ) from error
    context = gpurt.ModelPackageContext(arguments.output)
    variants = {name: context.get_variant_names(name) for name in context.get_component_names()}
    size = _folder_size(arguments.output)
    if arguments.json:
        print_json({"output": arguments.output, "bytes": size, "variants": variants})
        return
    for name, names in variants.items():
        print(f"{name}: {', '.join(names)}")
    print(printable(f"{arguments.output}: {_format_size(size)}"))


def show(arguments: argparse.Namespace) -> None:
    consent = arguments.allow_external_paths
    context = gpurt.ModelPackageContext(arguments.package, allow_external_paths=consent)
    options = gpurt.SessionOptions()
    if arguments.machine is not None:
        if arguments.machine != "cpu":
            options.add_provider_for_devices([gpurt.get_virtual_device(arguments.machine)], {})
        options.add_provider(CPU, {})
    elif offered := [name for plugin in load_plugins(arguments) for name in plugin.providers]:
        available = gpurt.get_available_providers()
        for provider in sorted(available, key=lambda name: name not in offered):
            options.add_provider(provider, {})
    selecting = gpurt.ModelPackageOptions(options)
    machine = {None: "this machine", "cpu": "a machine with no GPU"}.get(arguments.machine, arguments.machine)
    selections = {name: context.explain(name, selecting) for name in context.get_component_names()}
    if arguments.json:
        print_json({name: dataclasses.asdict(selection) for name, selection in selections.items()})
        return
    print(printable(f"{arguments.package}: {_format_size(_folder_size(arguments.package))}"))
    for name, selection in selections.items():
        picked = "no variant" if selection.selected is None else selection.selected
        print(f"\n{printable(f'{name}: {machine} picks {picked}')}")
        rows = [("", "VARIANT", "PROVIDER", "SCORE", "WHY")]
        for variant in selection.variants:
            mark = "*" if variant.name == selection.selected else ""
            score = "skipped" if variant.score is None else str(variant.score)
            rows.append((mark, variant.name, variant.ep or "", score, variant.reason))
        print_table(rows)


def verify(arguments: argparse.Namespace) -> None:
    consent = arguments.allow_external_paths
    lines = gpurt.verify_package(arguments.package, allow_external_paths=consent, progress=True)
    if arguments.json:
        print_json({"verified": list(lines)})
        return
    for line in lines:
        print(f"ok  {printable(line)}")


def _parse_named_models(entries: list[str], option: str) -> dict[str, str]:
    models = {}
    for entry in entries:
        name, _, model = entry.partition("=")
        if not (name and model):
            raise CommandError(f"{option} takes NAME=MODEL, not {entry!r}")
        if name in models:
            raise CommandError(f"{option} is given twice for {name!r}")
        models[name] = model
    return models


def _package_source(model: str, precision: str | None, device: str) -> gpurt.PackageSource:
    if os.path.isfile(model) or (model.endswith(".onnx") and not os.path.isdir(model)):
        if precision is not None:
            raise CommandError(f"{model} is an ONNX model already, so its precision cannot be chosen")
        return gpurt.PackageSource(model)
    from gpurt.llm import ModelError, package_source

    try:
        return package_source(model, precision=precision, device=device, progress=True)
    except (ModelError, ValueError) as error:
        if isinstance(error, ModelError) and (files := onnx_files_in(Path(model))):
            raise CommandError(
                f"{model} is no checkpoint that gpurt converts; name an ONNX file, such as {files[0]}"
            ) from error
        raise CommandError(error) from error


def _folder_size(folder: str) -> int:
    return sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())


def _format_size(size: int) -> str:
    return f"{size / 1e6:,.1f} MB" if size >= 1e6 else f"{size / 1e3:.1f} kB"
