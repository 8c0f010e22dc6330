"""Loads a decoder on the CPU and runs it, then prints this process's peak resident bytes."""

import importlib
import re
import sys
from pathlib import Path

import numpy as np

from bench.decoding import GrowingDecoder, blank_caches
from gpurt.llm.writer import Architecture

# 2.02 GB in float32, which one protobuf file can just hold. The embedding is tied, so every weight is read.
ARCHITECTURE = Architecture(
    layers=10,
    hidden_size=2048,
    mlp_size=5632,
    heads=32,
    kv_heads=4,
    head_size=64,
    vocab_size=32000,
    tied_embeddings=True,
)


def main(runtime_name: str, path: str, way: str = "path") -> None:
    """Loads by `way`: `path`, `context-enable` or `bytes`. The caller's bytes are left out of the peak."""
    runtime = importlib.import_module(runtime_name)
    options = runtime.SessionOptions()
    options.log_severity_level = 3
    if way == "context-enable":
        options.add_session_config_entry("ep.context_enable", "1")
    data = Path(path).read_bytes() if way == "bytes" else b""
    session = runtime.InferenceSession(data or path, options, ["CPUExecutionProvider"])
    decoder = GrowingDecoder(session, blank_caches(ARCHITECTURE, np.dtype(np.float32)))
    for tokens in (16, 1, 1, 1):
        assert np.isfinite(decoder.feed(np.arange(tokens)[None])).all()
    # Unlike getrusage's, this peak starts afresh at exec, and so leaves out the parent's.
    (kilobytes,) = re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    print(1024 * int(kilobytes) - len(data))


if __name__ == "__main__":
    main(*sys.argv[1:])
