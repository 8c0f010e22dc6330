"""Times `gpurt.llm` as a user calls it: from a prompt's text to a reply's, sampling included."""

import os
import statistics
from pathlib import Path

import numpy as np
import tokenizers

from bench.decoding import PROVIDERS, blank_caches, token_feeds
from bench.gpu import reference
from bench.gpu.harness import Figures
from bench.gpu.sizes import Sizes
from bench.gpu.workloads.base import written_once
from bench.gpu.workloads.decoder import seeded_decoder
from gpurt.llm import Model
from gpurt.llm.writer import Architecture

_CHECKED_TOKENS, _REPLIES = 3, 7
_LOGIT_ERROR = 0.05  # that float16 can explain, where logits have a variance of 1


def measure_generation(sizes: Sizes, scratch: Path, arch: Architecture) -> Figures:
    path = seeded_decoder(scratch, arch, "float16")
    folder = written_once(scratch, (path, "tokenizer"), lambda draft: _add_tokenizer(draft, path, arch))
    model = Model(folder, provider=PROVIDERS["cuda"])
    _check_greedy_tokens(model, path, arch)
    prompt = " ".join(map(str, np.random.default_rng(0).integers(arch.vocab_size, size=sizes.context)))
    figures = {}
    for name, temperature in (("greedy", 0), ("top-p", 0.8)):
        replies = [
            model.generate(
                prompt, max_tokens=4 * sizes.decode_steps, temperature=temperature, top_p=0.9, seed=0
            )
            for _ in range(_REPLIES if sizes.timed else 1)
        ]
        figures[f"{name} tokens/s"] = statistics.median(each.tokens_per_second or 0 for each in replies)
    figures["first token ms"] = 1e3 * statistics.median(each.prompt_seconds for each in replies)
    return figures if sizes.timed else {"tokens": len(replies[0].tokens)}


def _add_tokenizer(folder: Path, model: Path, arch: Architecture) -> None:
    """Links the model into `folder`, beside a tokenizer that spells each token as its id."""
    for file in model.parent.iterdir():
        os.link(file, folder / file.name)
    words = {str(token): token for token in range(arch.vocab_size)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))


def _check_greedy_tokens(model: Model, path: Path, arch: Architecture) -> None:
    reply = model.generate("7", max_tokens=_CHECKED_TOKENS)
    ids = np.array([reply.prompt_tokens + reply.tokens[:-1]])
    feeds = token_feeds(ids, 0) | blank_caches(arch, np.dtype(np.float16))
    ((logits,),) = reference.evaluate(path, feeds, ["logits"])
    if (logits[range(len(logits)), reply.tokens] < logits.max(axis=1) - _LOGIT_ERROR).any():
        raise AssertionError(f"wrong answer: the tokens are {reply.tokens}, not {logits.argmax(axis=1)}")
