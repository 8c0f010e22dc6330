"""`gpurt compile`: writes a compiled model."""

import argparse
from pathlib import Path

import gpurt
from gpurt.cli.plugins import full_provider_name
from gpurt.cli.sessions import add_provider_arguments, require_provider, why_no_cuda
from gpurt.cli.terminal import CPU, CUDA, CommandError, add_json_argument, print_json, print_status, printable
from gpurt.wrong_files import explain_folder, explain_missing


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = "Compile a model, so that it loads and runs with no further compiling."
    add = parser.add_argument
    add("model", type=Path, help="an ONNX file")
    add("-o", "--output", type=Path, metavar="FILE", help="default: <stem>_ctx.onnx, beside the model")
    add("--arch", metavar="sm_NN", help="needs no GPU (default: that of this machine's GPU)")
    add("--embed", action="store_true", help="keep the payload inside the model, and not in a file beside it")
    add("--tuning-file", metavar="FILE", help="results of `gpurt tune --out` (default: those in the cache)")
    add(
        "--weightless",
        choices=("external_only", "all"),
        help="leave out the weights that the model keeps in external files, or all of them",
    )
    add_provider_arguments(parser, default="cuda")
    add_json_argument(parser)


def run(arguments: argparse.Namespace) -> None:
    model: Path = arguments.model
    if not model.is_file():
        cure = explain_folder(model) if model.is_dir() else explain_missing(model)
        raise CommandError(f"{model} is not a model file. {cure}")
    output = arguments.output or model.with_name(f"{model.stem}_ctx.onnx")
    options = gpurt.SessionOptions()
    tuning = {"tuning_file": arguments.tuning_file} if arguments.tuning_file else {}
    device = _target_device(arguments)
    options.add_provider_for_devices([device], dict(arguments.option) | tuning)
    flags = gpurt.OrtCompileApiFlags.ERROR_IF_NO_NODES_COMPILED
    compiler = gpurt.ModelCompiler(
        options, model, embed_compiled_data_into_model=arguments.embed, flags=flags
    )
    compiler.set_weightless_mode(arguments.weightless or "none")
    print_status(printable(f"Compiling {model}..."))
    compiler.compile_to_file(output)
    needs = gpurt.get_compatibility_info_from_model(output, device.ep_name)
    if arguments.json:
        print_json({"output": str(output), "provider": device.ep_name, "needs": needs})
    else:
        print(printable(f"{output} needs {needs or device.ep_name}"))
    if arguments.weightless and output.resolve().parent != model.resolve().parent:
        print_status(
            printable(f"It is weightless, so put the files that hold the weights of {model} beside it.")
        )


def _target_device(arguments: argparse.Namespace) -> gpurt.OrtEpDevice:
    provider = full_provider_name(arguments.provider or "cuda")
    if provider == CPU:
        raise CommandError(
            "the CPU provider runs a model as it is, so leave out --provider to compile for CUDA"
        )
    if provider != CUDA:
        if arguments.arch is not None:
            raise CommandError(f"--arch is for CUDA; give {provider} its target with --option")
        require_provider(arguments)
        return next(device for device in gpurt.get_ep_devices() if device.ep_name == provider)
    if arguments.arch is not None:
        return gpurt.get_virtual_device(arguments.arch)
    for device in gpurt.get_ep_devices():
        if device.ep_name == CUDA and not device.device.is_virtual:
            return device
    raise CommandError(
        f"there is no usable GPU to compile for: {why_no_cuda()}; or name one, as in --arch sm_90"
    )
