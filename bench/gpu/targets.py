"""What gpurt should reach on an H100."""

from typing import NamedTuple

from bench.gpu.harness import OURS

TORCH_GRAPH, TORCH_COMPILE, TORCH_CUDNN = "torch-graph", "torch-compile", "torch-cudnn"
ONNXRUNTIME, ONNXRUNTIME_GRAPH = "onnxruntime-gpu", "onnxruntime-gpu-graph"
SHARE_OF_COPY = "% of copy"
_PEERS = (TORCH_GRAPH, TORCH_COMPILE, ONNXRUNTIME, ONNXRUNTIME_GRAPH)


class Target(NamedTuple):
    """A lower bound on gpurt's `figure` in `case`: absolute, or as a ratio to the best of the `baselines`."""

    label: str
    case: str
    figure: str
    least: float
    baselines: tuple[str, ...] = ()
    """The runtimes to compare with."""
    baseline_case: str = ""
    """The case that they run, if it is not `case`."""


def _against_peers(label: str, case: str, least: float, figure: str = "items/s") -> Target:
    return Target(f"{label}, over the best peer", case, figure, least, _PEERS)


TARGETS = [
    Target("Llama-3.1-8B float16 decode, tokens/s", "decode/llama-float16", "tokens/s", 180),
    _against_peers("Llama-3.1-8B float16 decode", "decode/llama-float16", 1.05, "tokens/s"),
    Target("Llama-3.1-8B int4 decode, tokens/s", "decode/llama-int4", "tokens/s", 500),
    Target("Llama-3.2-1B float16 decode, tokens/s", "decode/small-llama-float16", "tokens/s", 1000),
    Target(
        "Llama-3.1-8B float16 at batch 16, over batch 1",
        *("decode/llama-float16-x16", "tokens/s", 11, (OURS,), "decode/llama-float16"),
    ),
    Target(
        "Llama-3.1-8B float16 serving 64 clients, 1,024 tokens in and 256 out, output tokens/s",
        *("generate/serve-llama-float16", "output tokens/s", 3500),
    ),
    Target("Decode attention, 32,768 tokens, BNSH, % of copy", "attention/decode-32768", SHARE_OF_COPY, 85),
    Target(
        "Decode attention, 32,768 tokens, BNHS, % of copy", "attention/decode-32768-BNHS", SHARE_OF_COPY, 85
    ),
    Target("Causal prefill attention, 4,096 tokens, TFLOP/s", "attention/prefill-4096", "TFLOP/s", 550),
    Target(
        "Causal prefill attention, 4,096 tokens, over cuDNN",
        *("attention/prefill-4096", "TFLOP/s", 0.9, (TORCH_CUDNN,)),
    ),
    Target(
        "Llama-3.1-8B int4 prompt of 1,024 tokens, over float16",
        *("prompt/llama-int4", "tokens/s", 0.9, (OURS,), "prompt/llama-float16"),
    ),
    *(
        _against_peers(f"{label} {kind}, batch {batch}", f"network/{name}-{kind}-x{batch}", least)
        for label, name in (("BERT-base", "bert"), ("ResNet-50", "resnet"))
        for kind, batch, least in (("float16", 1, 1.5), ("float16", 32, 1.1), ("float32", 32, 1.5))
    ),
    _against_peers("BERT-base TF32, batch 32", "network/bert-tf32-x32", 1.0),
    _against_peers("ResNet-50 TF32, batch 32", "network/resnet-tf32-x32", 0.8),
]
