"""Cases that only check answers, over more features than the timed ones reach."""

import itertools
from dataclasses import replace
from pathlib import Path

import numpy as np

import gpurt
from bench.decoding import (
    GrowingDecoder,
    InPlaceDecoder,
    blank_caches,
    open_session,
    token_feeds,
)
from bench.gpu import reference
from bench.gpu.harness import Figures
from bench.gpu.sizes import Sizes
from bench.gpu.workloads import BertWorkload
from bench.gpu.workloads.base import written_once
from bench.gpu.workloads.decoder import seeded_decoder
from gpurt.llm.writer.precision import FLOAT_TYPES, Precision
from tests import support
from tests.support.attention_cases import BOTH, make_case, random_case

_DECODE_STEPS = 8
_RUNS_TO_REPLAY = 3  # the first launches directly, and the second captures


def check_decoder(sizes: Sizes, scratch: Path, precision: str, cache: str, layout: str) -> Figures:
    """Checks a prompt and decode steps, alone and in a batch, against one float64 pass."""
    arch, prompt = sizes.checked_decoder, sizes.checked_tokens
    path, dtype = seeded_decoder(scratch, arch, precision), Precision.named(precision, "cuda").dtype
    ids = np.random.default_rng(0).integers(arch.vocab_size, size=(2, prompt + _DECODE_STEPS))

    def write_expected(folder: Path) -> None:
        feeds = token_feeds(ids, 0) | blank_caches(arch, dtype, batch=len(ids))
        np.save(folder / "logits.npy", reference.evaluate(path, feeds, ["logits"])[0])

    expected = np.load(written_once(scratch, (path, prompt), write_expected) / "logits.npy")
    session, errors = open_session(gpurt, path, "cuda", layout), []
    for batch in (1, 2):
        capacity = ids.shape[1] + 3 if cache == "shared" else 0
        caches = blank_caches(arch, dtype, layout, batch=batch, capacity=capacity)
        decoder = (
            InPlaceDecoder(gpurt, session, caches, "cuda") if capacity else GrowingDecoder(session, caches)
        )
        chunks = np.split(ids[:batch], range(prompt, ids.shape[1]), axis=1)
        logits = np.concatenate([decoder.feed(chunk.copy()) for chunk in chunks], axis=1)
        errors.append(reference.checked_error(logits, expected[:batch], dtype, arch.layers))
    return {"error": max(errors)}


def check_attention(sizes: Sizes, precision: str, layout: str) -> Figures:
    """Checks a prompt and a ragged decode batch with Llama's heads, then random mixes of features."""
    arch, tokens = sizes.llama, sizes.checked_tokens
    common = {"dtype": FLOAT_TYPES[precision], "layout": layout, "size": arch.head_size}
    llama = {
        "heads": (arch.heads, arch.kv_heads),
        "pairs": arch.head_size // 2,
        "packed": True,
        "shared": BOTH,
    }
    cases = [
        make_case(tokens, tokens, capacity=tokens + 3, **llama, **common),
        make_case([8 * tokens + 1, tokens], capacity=8 * tokens + 8, **llama, **common),
        *(random_case(seed, longest=tokens, **common) for seed in range(sizes.random_attention_cases)),
    ]
    for case in cases:
        session = case.session(support.CUDA)
        for _ in range(_RUNS_TO_REPLAY):
            results = case.run(session)
        case.check(results)
    return {"cases": len(cases)}


def check_encoder(sizes: Sizes, scratch: Path, precision: str) -> Figures:
    """Checks BERT on padded batches of changing shape."""
    arch, tokens = replace(sizes.bert, layers=2, vocabulary=500), sizes.checked_tokens
    encoder = BertWorkload(scratch=scratch, arch=arch, precision=precision, batch=1)
    session, errors = open_session(gpurt, encoder.path, "cuda"), []
    batches = ([tokens], [tokens // 2, 5, tokens // 3])
    for lengths, seed in itertools.product(batches, range(_RUNS_TO_REPLAY)):
        feeds = encoder.feeds(lengths, seed)
        (actual,) = session.run(None, feeds)
        (expected,) = reference.evaluate(encoder.path, feeds, encoder.outputs)
        errors.append(reference.checked_error(actual, expected, encoder.dtype, arch.layers))
    return {"error": max(errors)}
