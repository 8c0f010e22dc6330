"""Times `gpurt.llm` as a user calls it: from a prompt's text to a reply's, sampling included."""

import os
import statistics
import time
from pathlib import Path
from queue import SimpleQueue

import numpy as np
import tokenizers

from bench.decoding import PROVIDERS, blank_caches, token_feeds
from bench.gpu import reference
from bench.gpu.harness import Figures
from bench.gpu.sizes import Sizes
from bench.gpu.workloads.base import written_once
from bench.gpu.workloads.decoder import seeded_decoder
from gpurt.llm import Model, Reply, Update
from gpurt.llm.writer import Architecture

_CHECKED_TOKENS, _REPLIES, _SERVED_ROUNDS = 3, 7, 2
_LOGIT_ERROR = 0.05  # that float16 can explain, where logits have a variance of 1


def measure_generation(sizes: Sizes, scratch: Path, arch: Architecture) -> Figures:
    # Random weights soon repeat themselves, which speculation would turn into a speed that no text has.
    model = Model(folder_with_tokenizer(scratch, arch), provider=PROVIDERS["cuda"], speculate=False)
    _check_greedy_tokens(model.generate("7", max_tokens=_CHECKED_TOKENS), scratch, arch)
    random = np.random.default_rng(0)

    def new_prompt() -> str:
        """Returns a prompt that the prefix cache does not hold."""
        return " ".join(map(str, random.integers(arch.vocab_size, size=sizes.context)))

    figures = {}
    for name, temperature in (("greedy", 0), ("top-p", 0.8)):
        replies = [
            model.generate(
                new_prompt(), max_tokens=4 * sizes.decode_steps, temperature=temperature, top_p=0.9, seed=0
            )
            for _ in range(_REPLIES if sizes.timed else 1)
        ]
        figures[f"{name} tokens/s"] = statistics.median(each.tokens_per_second or 0 for each in replies)
    figures["first token ms"] = 1e3 * statistics.median(each.prompt_seconds for each in replies)
    return figures if sizes.timed else {"tokens": len(replies[0].tokens)}


def measure_serving(sizes: Sizes, scratch: Path) -> Figures:
    """Times clients that each send a new prompt as soon as their last reply has ended."""
    arch, clients = sizes.llama, sizes.clients
    folder = folder_with_tokenizer(scratch, arch)
    model = Model(folder, provider=PROVIDERS["cuda"], max_batch_size=clients, speculate=False)
    random = np.random.default_rng(0)
    ends: SimpleQueue[Update] = SimpleQueue()

    def send(prompt_length: int, max_tokens: int) -> None:
        prompt = random.integers(arch.vocab_size, size=prompt_length).tolist()
        request = model.prepare(prompt, max_tokens=max_tokens, ignore_eos=True)
        model.engine.submit(
            request, lambda update: (update.finish_reason or update.error) and ends.put(update)
        )

    def receive() -> Reply:
        update = ends.get()
        if update.error:
            raise update.error
        return update.request.reply

    def serve(rounds: int) -> list[Reply]:
        for _ in range(clients):
            send(sizes.context, sizes.served_tokens)
        replies = []
        for unsent in range((rounds - 1) * clients, -clients, -1):
            replies.append(receive())
            if unsent > 0:
                send(sizes.context, sizes.served_tokens)
        return replies

    with model.engine.running_in_thread():
        for _ in range(clients):
            send(1, _CHECKED_TOKENS)
        _check_greedy_tokens([receive() for _ in range(clients)][-1], scratch, arch)
        if sizes.timed:
            serve(_SERVED_ROUNDS)  # plans, tunes and captures
        start = time.perf_counter()
        replies = serve(_SERVED_ROUNDS)
        seconds = time.perf_counter() - start
    tokens = sum(len(reply.tokens) for reply in replies)
    if not sizes.timed:
        return {"tokens": tokens}
    return {
        "output tokens/s": tokens / seconds,
        "first token ms": 1e3 * statistics.median(reply.prompt_seconds for reply in replies),
        "a client's tokens/s": statistics.median(reply.tokens_per_second or 0 for reply in replies),
        "preemptions": model.engine.stats().preemptions,
    }


def folder_with_tokenizer(scratch: Path, arch: Architecture) -> Path:
    """Returns the folder of a seeded float16 decoder that `gpurt.llm` can load."""
    path = seeded_decoder(scratch, arch, "float16")
    return written_once(scratch, (path, "tokenizer"), lambda draft: _add_tokenizer(draft, path, arch))


def _add_tokenizer(folder: Path, model: Path, arch: Architecture) -> None:
    """Links the model into `folder`, beside a tokenizer that spells each token as its id."""
    for file in model.parent.iterdir():
        os.link(file, folder / file.name)
    words = {str(token): token for token in range(arch.vocab_size)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))


def _check_greedy_tokens(reply: Reply, scratch: Path, arch: Architecture) -> None:
    """Checks the reply to a prompt of one token against float64."""
    path = seeded_decoder(scratch, arch, "float16")
    ids = np.array([reply.prompt_tokens + reply.tokens[:-1]])
    feeds = token_feeds(ids, 0) | blank_caches(arch, np.dtype(np.float16))
    ((logits,),) = reference.evaluate(path, feeds, ["logits"])
    if (logits[range(len(logits)), reply.tokens] < logits.max(axis=1) - _LOGIT_ERROR).any():
        raise AssertionError(f"wrong answer: the tokens are {reply.tokens}, not {logits.argmax(axis=1)}")
