"""`gpurt compile`: writes a compiled model."""

import argparse
from pathlib import Path

import gpurt
from gpurt.cli.sessions import why_no_cuda
from gpurt.cli.terminal import CUDA, CommandError, print_status, printable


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


def run(arguments: argparse.Namespace) -> None:
    model: Path = arguments.model
    if not model.is_file():
        raise CommandError(f"{model} is not a model file")
    output = arguments.output or model.with_name(f"{model.stem}_ctx.onnx")
    options = gpurt.SessionOptions()
    tuning = {"tuning_file": arguments.tuning_file} if arguments.tuning_file else {}
    options.add_provider_for_devices([_target_device(arguments.arch)], tuning)
    flags = gpurt.OrtCompileApiFlags.ERROR_IF_NO_NODES_COMPILED
    compiler = gpurt.ModelCompiler(
        options, model, embed_compiled_data_into_model=arguments.embed, flags=flags
    )
    compiler.set_weightless_mode(arguments.weightless or "none")
    print_status(printable(f"Compiling {model}..."))
    compiler.compile_to_file(output)
    print(printable(f"{output} needs {gpurt.get_compatibility_info_from_model(output, CUDA)}"))
    if arguments.weightless and output.resolve().parent != model.resolve().parent:
        print_status(
            printable(f"It is weightless, so put the files that hold the weights of {model} beside it.")
        )


def _target_device(architecture: str | None) -> gpurt.OrtEpDevice:
    if architecture is not None:
        return gpurt.get_virtual_device(architecture)
    for device in gpurt.get_ep_devices():
        if device.ep_name == CUDA and not device.device.is_virtual:
            return device
    raise CommandError(
        f"there is no usable GPU to compile for: {why_no_cuda()}; or name one, as in --arch sm_90"
    )
