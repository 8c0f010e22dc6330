"""SmolLM2 through the engine on the CPU: continuous batching, and speculation."""

import time

import numpy as np
import pytest

from gpurt.llm import Model
from gpurt.llm.stream import generate_all
from tests.support import CPU, import_onnxruntime
from tests.support.passages import OTHER, REPEATING
from tests.support.zoo import SMOLLM2, builder_folder

REQUESTS, FIXED_BATCH = 32, 8
REPLY_TOKENS = 128


def mixed_requests(seed):
    """Returns (prompt, reply length) pairs. Each seed has the same log-normal lengths, and new prompts."""
    lengths = np.random.default_rng(0).lognormal(np.log([32, 48]), [0.7, 1.0], (REQUESTS, 2))
    random = np.random.default_rng(seed)
    return [
        (random.integers(100, 40_000, prompt).tolist(), reply)
        for prompt, reply in lengths.clip(4, 256).astype(int).tolist()
    ]


def tokens_per_second(generate, requests, batch_size):
    """Times `generate` on one batch after another."""
    start = time.perf_counter()
    for first in range(0, len(requests), batch_size):
        generate(requests[first : first + batch_size])
    return sum(length for _, length in requests) / (time.perf_counter() - start)


@pytest.mark.benchmark(group="SmolLM2, 32 requests of mixed lengths")
def test_continuous_batching(benchmark, record_property):
    """Speculation is off, since replies to random prompts repeat themselves more than real ones."""
    model = Model(SMOLLM2, provider=CPU, speculate=False)

    def generate(batch):
        requests = [model.prepare(prompt, max_tokens=length, ignore_eos=True) for prompt, length in batch]
        replies = generate_all(model.engine, requests)
        assert [len(reply.tokens) for reply in replies] == [length for _, length in batch]

    def generate_fixed(batch):
        """A fixed batch keeps all its rows until the longest reply ends."""
        generate([(prompt, max(length for _, length in batch)) for prompt, _ in batch])

    generate([(prompt, length // 16 + 1) for prompt, length in mixed_requests(1)])  # makes the plans
    continuous = benchmark.pedantic(tokens_per_second, (generate, mixed_requests(2), REQUESTS))
    fixed = tokens_per_second(generate_fixed, mixed_requests(3), FIXED_BATCH)
    shrinking = tokens_per_second(generate, mixed_requests(4), FIXED_BATCH)
    record_property("tokens/s", continuous)
    record_property(f"tokens/s in fixed batches of {FIXED_BATCH}", fixed)
    record_property("and if finished rows leave those batches", shrinking)
    record_property("ratio to fixed batches, which should be 2 or more", continuous / fixed)


@pytest.mark.benchmark(group="SmolLM2, 32 requests of mixed lengths")
@pytest.mark.parametrize("batch_size", [FIXED_BATCH, REQUESTS])
def test_onnxruntime_genai(benchmark, record_property, batch_size):
    """Its continuous batching needs PagedAttention, which onnxruntime has only for GPUs."""
    import_onnxruntime()
    genai = pytest.importorskip("onnxruntime_genai")
    model = genai.Model(str(builder_folder("fp32", "cpu")))
    padding = genai.Tokenizer(model).pad_token_id

    def generate(batch):
        width, steps = max(len(prompt) for prompt, _ in batch), max(length for _, length in batch)
        parameters = genai.GeneratorParams(model)
        total = width + steps
        parameters.set_search_options(
            batch_size=len(batch), min_length=total, max_length=total, do_sample=False
        )
        generator = genai.Generator(model, parameters)
        generator.append_tokens(
            np.array([each + [padding] * (width - len(each)) for each, _ in batch], np.int32)
        )
        for _ in range(steps):
            generator.generate_next_token()
        assert len(generator.get_sequence(0)) == total

    generate([(prompt, 2) for prompt, _ in mixed_requests(1)[:2]])
    record_property(
        "tokens/s", benchmark.pedantic(tokens_per_second, (generate, mixed_requests(2), batch_size))
    )


@pytest.mark.benchmark(group="SmolLM2 with speculation")
@pytest.mark.parametrize("chats", [REPEATING, OTHER], ids=["quoting and editing", "other text"])
def test_speculation(benchmark, record_property, chats):
    """The two replies to a chat advance in turns, since the machine's speed drifts by more than 3%."""
    models = [Model(SMOLLM2, provider=CPU, speculate=speculate) for speculate in (True, False)]
    for model in models:
        model.generate(REPEATING["correct"], max_tokens=32)  # makes the plans

    def decode_in_turns(chat):
        streams = [model.stream(chat, max_tokens=REPLY_TOKENS) for model in models]
        while unfinished := [stream for stream in streams if not stream.reply.finish_reason]:
            next(min(unfinished, key=lambda stream: len(stream.reply.tokens)), None)
        assert streams[0].reply.tokens == streams[1].reply.tokens
        return [stream.reply.decode_seconds for stream in streams]

    before = models[0].engine.stats()
    seconds = np.array(benchmark.pedantic(lambda: list(map(decode_in_turns, chats.values()))))
    after = models[0].engine.stats()
    tokens, steps = after.generated_tokens - before.generated_tokens, after.steps - before.steps
    record_property("tokens a step", tokens / steps)
    record_property("time over that without speculation", seconds[:, 0].sum() / seconds[:, 1].sum())
    record_property("for the worst chat", (seconds[:, 0] / seconds[:, 1]).max())
