"""`session.sampled_rows_output` on whole decoders: only the sampled rows pass the last attention."""

import numpy as np
import pytest

import gpurt
from gpurt.llm.sampler import SESSION_CONFIG
from gpurt.llm.writer import Architecture, write_seeded_model
from gpurt.prims.notes import NoteKind
from tests import emulator, support
from tests.compiled.conftest import forbid_nvrtc  # noqa: F401
from tests.compiled.support import compiler_for
from tests.llm.test_sampler import NO_EXTRAS
from tests.support import CPU, CUDA, note_kinds

BLOCK = 32
PAGED = SESSION_CONFIG | {"session.paged_kv_cache": str(BLOCK)}
TINY = Architecture(layers=1, hidden_size=64, mlp_size=96, heads=2, kv_heads=1, head_size=64, vocab_size=200)
CACHES = ("past_key_values.0.key", "past_key_values.0.value")
OUTPUTS = ["next_tokens", "logprobs", "logprob_tokens", "present.0.key"]


def prompts_of(lengths):
    return [np.random.default_rng(row).integers(200, size=length) for row, length in enumerate(lengths)]


def padded_feeds(prompt, dtype):
    empty = np.zeros((1, TINY.kv_heads, 0, TINY.head_size), dtype)
    return {"input_ids": prompt[None], "attention_mask": np.ones_like(prompt)[None]} | dict.fromkeys(
        CACHES, empty
    )


def paged_feeds(prompts, dtype):
    cache = np.zeros((2 * len(prompts), BLOCK, TINY.kv_heads, TINY.head_size), dtype)
    return dict.fromkeys(CACHES, cache) | {
        "input_ids": np.concatenate(prompts),
        "cumulative_sequence_lengths": np.cumsum([0, *map(len, prompts)], dtype=np.int32),
        "past_sequence_lengths": np.zeros(len(prompts), np.int32),
        "block_table": np.arange(len(cache), dtype=np.int32).reshape(-1, 2),
    }


def sampling_feeds(rows, is_plain=False):
    settings = np.tile(np.array((*NO_EXTRAS[:-1], 0), np.float64), (len(rows), 1))
    return {
        "sampled_rows": np.array(rows, np.int64),
        "sampling": settings[:, :5] if is_plain else settings,
        "token_adjustments": np.zeros((4, 3), np.float32),
        "token_masks": np.zeros((4, 7), np.int32),
    }


def check_steps(session, source, dtype, is_paged, tolerance):
    """Compares steps of several mixes with onnxruntime, which runs one sequence at a time."""
    oracle = support.oracle_session(source)
    mixes = [([9], [8]), ([1], [0]), ([40], [3, 37, 38, 39]), ([4], [0, 1, 2, 3]), ([5], [])]
    if is_paged:
        mixes += [([1, 1, 1], [0, 1, 2]), ([1, 20, 3], [0, 21, 22, 23]), ([2] * 20, range(1, 40, 2))]
    for lengths, rows in mixes:
        prompts = prompts_of(lengths)
        whole = [oracle.run(["logits"], padded_feeds(prompt, dtype))[0][0] for prompt in prompts]
        logits = np.concatenate(whole).astype(np.float64)[list(rows)]
        expected = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
        feeds = paged_feeds(prompts, dtype) if is_paged else padded_feeds(prompts[0], dtype)
        tokens, logprobs, *_ = session.run(OUTPUTS, feeds | sampling_feeds(rows))
        plain, *_ = session.run(OUTPUTS, feeds | sampling_feeds(rows, is_plain=True))
        for chosen in (tokens, plain):
            np.testing.assert_allclose(expected[range(len(rows)), chosen], expected.max(1), atol=tolerance)
        np.testing.assert_allclose(logprobs[:, :1].ravel(), expected.max(1), atol=tolerance)


@pytest.mark.parametrize("is_paged", [False, True])
@pytest.mark.parametrize("precision", ["float32", "int4"])
@pytest.mark.parametrize("provider", [CPU, pytest.param(CUDA, marks=pytest.mark.sweep)])
def test_sampled_rows_have_the_logits_of_the_whole(tmp_path, provider, precision, is_paged):
    source = write_seeded_model(tmp_path, TINY, precision, device="cpu")
    session = support.session(source, provider, PAGED if is_paged else SESSION_CONFIG)
    check_steps(session, source, np.float32, is_paged, 1e-4)


@pytest.mark.parametrize("is_paged", [False, True])
@pytest.mark.parametrize(("rows", "gathers"), [([2, 8], 2), ([8], 2), (range(9), 0), ([], 0)])
def test_only_sampled_rows_pass_the_last_attention(tmp_path, monkeypatch, is_paged, rows, gathers):
    nodes, make_plan = [], gpurt.runtime.output_routing.make_plan

    def watched(*arguments):
        plan = make_plan(*arguments)
        nodes.extend((node.primitive.name, node.outputs[0].shape) for node in plan.nodes)
        return plan

    monkeypatch.setattr("gpurt.runtime.output_routing.make_plan", watched)
    source = write_seeded_model(tmp_path, TINY, "float32")
    prompts = prompts_of([9])
    feeds = paged_feeds(prompts, np.float32) if is_paged else padded_feeds(prompts[0], np.float32)
    session = support.session(source, CPU, PAGED if is_paged else SESSION_CONFIG)
    session.run(OUTPUTS, feeds | sampling_feeds(rows))
    heights = [np.prod(shape[:-1]) for name, shape in nodes if "matmul" in name]
    assert heights == [9] + [len(rows)] * (5 if rows else 0)
    assert [name for name, _ in nodes].count("gather") == 1 + gathers  # one is the embedding


@pytest.mark.emulated
@pytest.mark.sweep
def test_a_plain_decode_step_adds_one_kernel(tmp_path):
    source = write_seeded_model(tmp_path, TINY, "float16")
    feeds, counts = paged_feeds(prompts_of([1, 1, 1]), np.float16), []
    for config, outputs, extra in [
        ({"session.paged_kv_cache": str(BLOCK)}, ["logits", OUTPUTS[-1]], {}),
        (PAGED, OUTPUTS, sampling_feeds(range(3), is_plain=True)),
    ]:
        session = support.session(source, CUDA, config)
        session.run(outputs, feeds | extra)
        with emulator.measure() as measured:
            session.run(outputs, feeds | extra)
        counts.append(measured.kernel_launches)
    assert counts[1] == counts[0] + 1


@pytest.mark.emulated
@pytest.mark.sweep
def test_a_compiled_model_samples_rows_without_nvrtc(tmp_path, forbid_nvrtc):  # noqa: F811
    source = write_seeded_model(tmp_path, TINY, "float16")
    compiler_for(source).compile_to_file(tmp_path / "out.onnx")
    forbid_nvrtc()
    for config in (SESSION_CONFIG, PAGED):
        session = support.session(tmp_path / "out.onnx", CUDA, config)
        check_steps(session, source, np.float16, config is PAGED, 0.03)
        assert NoteKind.NOT_PRECOMPILED not in note_kinds(session)
