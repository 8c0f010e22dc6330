"""Many requests on one engine: each gets what it would get alone, and every block comes back."""

import gc
import os
import random
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import pytest

import gpurt
from gpurt.llm import Model, ModelError, grammar, penalties, sampler
from gpurt.llm.engine import block_manager, loop, paged_runner, request, scheduler
from gpurt.llm.engine.paged_runner import BLOCK_SIZE
from tests import emulator
from tests.llm.checkpoints import CONFIG, END, seeded_tensors, write_checkpoint
from tests.llm.reference import Reference
from tests.support import CPU, CUDA

NEAR_TIE = 1e-4
TOKEN_BYTES = 2 * 2 * 2 * 16 * 4  # keys and values, layers, heads, head size, float32
PAGED, SLOTS = None, "BNSH"
each_runner = pytest.mark.parametrize("value_layout", [PAGED, SLOTS], ids=["paged", "slots"])


@pytest.fixture
def checkpoint(tmp_path):
    """With an end-of-sequence token, which grammars need."""
    return write_checkpoint(tmp_path / "checkpoint", eos_token_id=END)


@pytest.fixture
def model(checkpoint):
    return Model(checkpoint, provider=CPU)


def submit(model, prompt, **options):
    """Returns a submitted request, and the list that receives its updates."""
    prepared, updates = model.prepare(prompt, **options), []
    model.engine.submit(prepared, updates.append)
    return prepared, updates


def drain(model):
    while model.engine.step():
        pass


def random_tokens(count, seed=0):
    return random.Random(seed).choices(range(256), k=count)


def mixed_requests(count):
    rng = random.Random(0)
    extras = [
        {},
        {"temperature": 0.8, "top_p": 0.9},
        {"temperature": 1.2, "top_k": 5, "min_p": 0.1},
        {"repetition_penalty": 1.3, "frequency_penalty": 0.5, "logprobs": 2},
        {"temperature": 1.0, "logit_bias": {7: 4.0}, "stop": "e"},
        {"temperature": 1.0, "regex": "[a-c]{5,30}"},
    ]
    for index in range(count):
        prompt = random_tokens(rng.choice([0, 40, 70]), seed=index % 2) + random_tokens(
            rng.randint(1, 30), index
        )
        yield prompt, {"max_tokens": rng.randint(1, 24), "seed": index, **rng.choice(extras)}


@pytest.mark.parametrize(
    ("provider", "value_layout"),
    [(CPU, PAGED), (CPU, SLOTS), pytest.param(CUDA, PAGED, marks=pytest.mark.sweep)],
)
def test_64_mixed_requests_with_cancellations_and_too_few_blocks(checkpoint, provider, value_layout):
    nbytes = (3 * 256 if value_layout else 12 * BLOCK_SIZE) * TOKEN_BYTES
    common = {"precision": "float32", "context_length": 128}
    model = Model(checkpoint, provider=provider, kv_cache_bytes=nbytes, value_layout=value_layout, **common)
    alone = Model(checkpoint, provider=CPU, speculate=False, value_layout=SLOTS, **common)
    cases = list(mixed_requests(64))
    submitted = [submit(model, prompt, **options) for prompt, options in cases]
    cancel_at = {index: index % 3 for index in range(0, 64, 5)}  # after so many tokens
    while model.engine.step():
        for index, count in cancel_at.items():
            if len(submitted[index][0].reply.tokens) >= count:
                model.engine.cancel(submitted[index][0])
    for index, ((prompt, options), (each, updates)) in enumerate(zip(cases, submitted, strict=True)):
        expected, reply = alone.generate(prompt, **options), each.reply
        if index in cancel_at:
            assert reply.tokens == expected.tokens[: len(reply.tokens)]
        else:
            assert (reply.tokens, reply.text) == (expected.tokens, expected.text)
            assert updates[-1].finish_reason == expected.finish_reason
        assert "".join(update.text for update in updates) == reply.text
        assert [token for update in updates for token in update.tokens] == reply.tokens
    stats = model.engine.stats()
    assert (stats.running, stats.waiting, stats.used_blocks) == (0, 0, 0)
    assert value_layout or (stats.preemptions > 0 and stats.cached_tokens > 0)


def test_a_sequence_has_at_most_one_partly_filled_block(model):
    requests = [submit(model, random_tokens(length, length), max_tokens=40)[0] for length in (1, 31, 32, 70)]
    while model.engine.step():
        lengths = [
            len(each.reply.prompt_tokens + each.reply.tokens) - 1 for each in requests if not each.is_done
        ]
        assert model.engine.stats().used_blocks == sum(-(-length // BLOCK_SIZE) for length in lengths)


def test_a_shared_system_prompt_is_computed_once(model, checkpoint):
    system = {"role": "system", "content": "".join(map(str, range(400)))[:1000]}
    model.generate([system, {"role": "user", "content": "First"}], max_tokens=2)
    reply = model.generate([system, {"role": "user", "content": "Second"}], max_tokens=4)
    assert reply.reused_tokens > 1000 - BLOCK_SIZE
    assert Reference(checkpoint).regret(reply) < NEAR_TIE


def test_n_replies_share_their_prompt_and_differ(model):
    options = {"max_tokens": 6, "temperature": 1.0}
    replies = model.generate_batch([random_tokens(100)], n=3, seed=5, **options)
    assert [reply.reused_tokens for reply in replies] == [0, 96, 96]
    alone = [model.generate(random_tokens(100), seed=seed, **options).tokens for seed in (5, 6, 7)]
    assert [reply.tokens for reply in replies] == alone and len(set(map(tuple, alone))) == 3


@each_runner
@pytest.mark.parametrize(
    "options",
    [{}, {"temperature": 0.1}, {"frequency_penalty": 0.02, "logprobs": 1}, {"regex": "(abcdefgh){9}x"}],
    ids=["greedy", "sampled", "penalised", "constrained"],
)
def test_speculation_leaves_the_reply_unchanged(checkpoint, value_layout, options):
    """A tiny model soon repeats itself, and all the more when it is biased towards a few tokens."""
    options = {"max_tokens": 90, "seed": 0, "logit_bias": dict.fromkeys(range(3), 8.0), **options}
    model, plain = (
        Model(checkpoint, provider=CPU, value_layout=value_layout, speculate=x) for x in (True, False)
    )
    reply, expected = model.generate("Hi", **options), plain.generate("Hi", **options)
    assert (reply.tokens, reply.finish_reason) == (expected.tokens, expected.finish_reason)
    if reply.logprobs:
        assert [each.logprob for each in reply.logprobs] == pytest.approx(
            [each.logprob for each in expected.logprobs], abs=1e-4
        )
    stats = model.engine.stats()
    assert stats.accepted_tokens > 0 and stats.steps == len(reply.tokens) - stats.accepted_tokens
    assert stats.used_blocks == 0


@each_runner
@pytest.mark.parametrize("provider", [CPU, pytest.param(CUDA, marks=pytest.mark.sweep)])
def test_the_cache_grows_on_demand_and_keeps_its_contents(checkpoint, provider, value_layout):
    model = Model(
        checkpoint, provider=provider, context_length=32, value_layout=value_layout, speculate=False
    )
    assert model.engine.stats().total_blocks == 0
    first = model.stream(random_tokens(9), max_tokens=5)
    next(first)
    assert model.engine.stats().total_blocks == 1
    second = model.generate(random_tokens(9, 1), max_tokens=2)
    assert (model.engine.stats().total_blocks, model.engine.stats().preemptions) == (2, 0)
    assert max(map(Reference(checkpoint).regret, [first.finish(), second])) < 0.02


@pytest.mark.emulated
def test_only_serving_takes_the_gpus_free_memory(checkpoint):
    model = Model(checkpoint, provider=CUDA, max_batch_size=10_000)
    model.generate([1], max_tokens=1)
    block_bytes = BLOCK_SIZE * TOKEN_BYTES // 2
    assert model.engine.stats().total_blocks == 2048 // BLOCK_SIZE
    with emulator.limit_memory(20 << 20), model.engine.running_in_thread():
        assert 17 << 20 < model.engine.stats().total_blocks * block_bytes < 19 << 20


def test_a_request_that_the_memory_cannot_hold_fails_alone(checkpoint, monkeypatch):
    monkeypatch.setattr("gpurt.llm.engine.cache_sizing._INITIAL_TOKENS", BLOCK_SIZE)
    model = Model(checkpoint, provider=CPU)
    model.generate([1], max_tokens=1)

    def refuse(*arguments):
        raise gpurt.errors.Fail("out of memory")

    monkeypatch.setattr(gpurt.OrtValue, "ortvalue_from_shape_and_type", refuse)
    cases = [(100, 2), (20, 40), (5, 5)]
    ends = [submit(model, random_tokens(length), max_tokens=more)[1] for length, more in cases]
    drain(model)
    assert [str(each[-1].error) for each in ends] == ["out of memory", "out of memory", "None"]


def test_a_cache_smaller_than_the_context_is_refused(checkpoint):
    with pytest.raises(ValueError, match="kv_cache_bytes is 1,000, but a context of 2048 tokens takes"):
        Model(checkpoint, provider=CPU, kv_cache_bytes=1000)


@each_runner
def test_bad_requests_fail_alone(tmp_path, monkeypatch, value_layout):
    """One has logits that are not finite, one makes the run raise, and one's callback raises."""
    tensors = seeded_tensors(CONFIG)
    tensors["model.embed_tokens.weight"][260] = float("nan")
    folder = write_checkpoint(tmp_path / "model", tensors)
    model, run = (
        Model(folder, provider=CPU, value_layout=value_layout),
        gpurt.InferenceSession.run_with_iobinding,
    )

    def run_unless_cursed(session, binding, options):
        if 261 in binding._inputs["input_ids"]:
            raise gpurt.errors.Fail("cursed")
        run(session, binding, options)

    monkeypatch.setattr(gpurt.InferenceSession, "run_with_iobinding", run_unless_cursed)
    options = {"max_tokens": 5, "logit_bias": {260: -99, 261: -99}}
    (first, _), (_, not_finite), (_, cursed), (last, _) = (
        submit(model, [token], **options) for token in (1, 260, 261, 2)
    )
    rude = model.prepare([3], **options)
    model.engine.submit(rude, lambda update: update.error or 1 / 0)
    drain(model)
    assert isinstance(not_finite[-1].error, ModelError) and str(cursed[-1].error) == "cursed"
    assert (len(rude.reply.tokens), model.engine.stats().used_blocks) == (1, 0)
    for good in (first.reply, last.reply):
        assert good.tokens == model.generate(good.prompt_tokens, **options).tokens


def test_a_stream_runs_only_while_it_is_read(model):
    unread, stream = model.stream("Hi"), model.stream("Ho", max_tokens=50)
    piece = next(stream)
    model.generate("Other", max_tokens=10)
    assert (unread.reply.tokens, stream.reply.text) == ([], piece)


def test_dropped_streams_and_conversations_free_their_blocks(model):
    stream, chat = model.stream("Hi"), model.conversation()
    next(stream), chat.generate("Hi", max_tokens=2)
    assert model.engine.stats().used_blocks == 2
    del stream
    assert model.engine.stats().used_blocks == 1
    del chat
    assert model.engine.stats().used_blocks == 0
    orphan = model.conversation().stream("Hi", max_tokens=4)
    assert len(orphan.finish().tokens) == 4 and model.engine.stats().used_blocks == 0


def test_a_deleted_model_frees_its_memory_without_the_collector(checkpoint):
    model = Model(checkpoint, provider=CPU)
    model.conversation().generate("Hi", max_tokens=2)
    buffers = weakref.ref(model.engine._loop._runner.buffers)
    gc.disable()
    try:
        del model
        assert buffers() is None
    finally:
        gc.enable()


@each_runner
def test_conversations_in_turn_each_reuse_all_that_they_computed(checkpoint, value_layout):
    model = Model(checkpoint, provider=CPU, context_length=96, value_layout=value_layout)
    chats = [model.conversation() for _ in range(4)]
    firsts = [chat.generate(str(index), max_tokens=5, regex="[a-z]{9}") for index, chat in enumerate(chats)]
    for chat, first in zip(chats, firsts, strict=True):
        reply = chat.generate("And?", max_tokens=3)
        assert reply.reused_tokens == len(first.prompt_tokens) + len(first.tokens) - 1
        assert Reference(checkpoint).regret(reply) < NEAR_TIE


def test_threads_are_batched_with_the_engines_own(model):
    prompts = [random_tokens(5, seed) for seed in range(6)]
    expected = [model.generate(prompt, max_tokens=12).text for prompt in prompts]
    updates, announced = SimpleQueue(), threading.Event()
    with model.engine.running_in_thread(announced.set), ThreadPoolExecutor(6) as pool:
        assert (
            list(pool.map(lambda prompt: "".join(model.stream(prompt, max_tokens=12)), prompts)) == expected
        )
        model.engine.submit(model.prepare("Hi", max_tokens=1), updates.put)
        assert updates.get(timeout=60).finish_reason == "max_tokens" and announced.wait(60)


@pytest.mark.parametrize("stride", [41, pytest.param(1, marks=pytest.mark.sweep)])
def test_ctrl_c_at_any_line_leaves_the_engine_usable(checkpoint, stride):
    """The interrupted call ends. Another request is either untouched, or told that it has failed."""
    model = Model(checkpoint, provider=CPU, context_length=64, kv_cache_bytes=96 * TOKEN_BYTES)
    prompts, options = [random_tokens(31), random_tokens(31, 1)], {"max_tokens": 3, "logprobs": 0}
    options |= {"temperature": 1.0, "seed": 0, "presence_penalty": -9.0, "regex": "[a-y][A-Y][a-y]"}
    expected = model.generate(prompts[0], **options).tokens
    modules = block_manager, loop, request, scheduler, paged_runner, sampler, penalties, grammar
    files = {module.__file__ for module in modules}
    lines_left = 0

    def interrupt(frame, event, argument):
        nonlocal lines_left
        if frame.f_code.co_filename not in files:
            return None
        lines_left -= event == "line"
        if lines_left == 0:
            raise KeyboardInterrupt
        return interrupt

    for line in range(1, 10_000, stride):
        model.engine._loop._runner.drop_bindings()  # so that binding them is interrupted too
        (bystander, updates), stream = (
            submit(model, prompts[0], **options),
            model.stream(prompts[1], **options),
        )
        lines_left, tracer = line, sys.gettrace()
        sys.settrace(interrupt)
        try:
            stream.finish()
        except KeyboardInterrupt:
            stream.close()
        finally:
            sys.settrace(tracer)
        drain(model)
        assert updates[-1].error or (bystander.reply.tokens, len(bystander.reply.logprobs)) == (
            expected,
            3,
        ), line
        assert model.engine.stats().used_blocks == 0, line
        if lines_left > 0:
            break
    assert lines_left > 0 and line > 200


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_forked_during_another_threads_step_can_generate(model):
    """The child's first thread usually gets the identifier of the one that was stepping."""
    options = {"max_tokens": 3, "regex": "[a-z]+"}
    expected, is_stepping, has_forked = model.generate("Hi", **options), threading.Event(), threading.Event()

    def hold_locks(update):
        with grammar._stack_size_lock, model._grammars._lock:
            is_stepping.set()
            has_forked.wait(60)

    model.engine.submit(model.prepare("Ho", max_tokens=1), hold_locks)
    with model.engine.running_in_thread():
        assert is_stepping.wait(60)
        if not (child := os.fork()):
            status = 1
            try:
                has_forked.set()
                reply = ThreadPoolExecutor(1).submit(model.generate, "Hi", **options).result(30)
                status = int(reply.tokens != expected.tokens)
            finally:
                os._exit(status)
        has_forked.set()
    assert os.waitpid(child, 0)[1] == 0


def test_the_engines_thread_outlives_a_failing_after_updates(model):
    updates = SimpleQueue()
    with model.engine.running_in_thread(after_updates=lambda: 1 / 0):
        for _ in range(2):
            model.engine.submit(model.prepare("Hi", max_tokens=2), updates.put)
            assert [updates.get(timeout=30).finish_reason for _ in range(2)] == [None, "max_tokens"]


@pytest.mark.emulated
@pytest.mark.sweep
@pytest.mark.sample
def test_a_steady_step_is_one_graph_launch_of_as_many_kernels_as_without_pages(checkpoint):
    def measure_steps(model, lengths):
        """Measures steps of sequences that have finished their prompts, and then cancels them."""
        options = [{}, {"temperature": 0.8, "top_p": 0.9}, {"temperature": 1.0, "top_k": 4}]
        requests = [
            submit(model, random_tokens(length, length), ignore_eos=True, **options[length % 3])[0]
            for length in lengths
        ]
        model.engine.step()
        plans = len(model._decoder.session.explain().plans)
        with emulator.measure() as measured:
            for _ in range(3):
                model.engine.step()
        for each in requests:
            model.engine.cancel(each)
        return measured, len(model._decoder.session.explain().plans) - plans

    paged, slots = (Model(checkpoint, provider=CUDA, speculate=False, value_layout=x) for x in (None, "BNHS"))
    # The most tokens come early, since a plan that enlarges the arena ends the earlier graphs.
    for warm_up in ([2], range(20, 28), [1, 2, 3, 4], [3]):
        measure_steps(paged, warm_up)
    for lengths in ([31], [30, 62, 2], [5, 6], range(10, 15), range(3, 11)):
        (measured, new_plans), (unpaged, _) = measure_steps(paged, lengths), measure_steps(slots, lengths)
        assert (measured.graph_launches, measured.graph_captures, measured.allocations) == (3, 0, 0)
        assert new_plans == 0 and measured.kernel_launches <= unpaged.kernel_launches
        assert measured.kernel_launches <= 3 * (5 * CONFIG["num_hidden_layers"] + 6)


@pytest.mark.emulated
def test_text_is_delivered_while_the_gpu_runs_the_next_step(checkpoint, monkeypatch):
    model, run = Model(checkpoint, provider=CUDA), gpurt.InferenceSession.run_with_iobinding
    events = []

    def logged_run(*arguments):
        events.append("(")
        run(*arguments)
        events.append(")")

    monkeypatch.setattr(gpurt.InferenceSession, "run_with_iobinding", logged_run)
    model.engine.submit(model.prepare([1], max_tokens=4), lambda update: events.append("u"))
    drain(model)
    assert "".join(events) == "()u()(u)(u)u"


def test_a_batch_is_planned_for_its_own_bucket(model):
    """The batch's offsets, which are one more, must not raise the bound to the next power of two."""
    for count in (1, 4):
        model.generate_batch([[token] for token in range(count)], max_tokens=2)
    bounds = [
        guard for guard in model._decoder.session.explain().plans[0].guards if guard.startswith("2 <= ")
    ]
    assert bounds == ["2 <= s0 <= 4"]
