"""BeamSearch, WhisperBeamSearch, GreedySearch, Sampling and NGramRepeatBlock."""

from collections.abc import Sequence

import numpy as np

from gpurt import dims, dtypes, errors
from gpurt import prims as p
from gpurt.dtypes import FLOAT32, INT32, INT64
from gpurt.ops.registry import MICROSOFT, operator
from gpurt.ops.search.beams import BeamStrategy
from gpurt.ops.search.loop import run_search
from gpurt.ops.search.models import EncoderDecoderModel, GptModel, SearchModel, Tensors
from gpurt.ops.search.processors import LogitsProcessors, TimestampRules, ban_repeated_ngrams
from gpurt.ops.search.single_sequence import GreedyStrategy, SamplingStrategy
from gpurt.prims import Tensor
from gpurt.prims.host_tasks import GraphBody

_GPT, _T5, _WHISPER = range(3)  # the values of model_type
_FLOAT_INPUTS = ("length_penalty", "repetition_penalty", "temperature")


@operator("BeamSearch", domain=MICROSOFT)
def beam_search(
    input_ids: Tensor,
    max_length: Tensor,
    min_length: Tensor | None = None,
    num_beams: Tensor | None = None,
    num_return_sequences: Tensor | None = None,
    length_penalty: Tensor | None = None,
    repetition_penalty: Tensor | None = None,
    vocab_mask: Tensor | None = None,
    prefix_vocab_mask: Tensor | None = None,
    attention_mask: Tensor | None = None,
    decoder_input_ids: Tensor | None = None,
    logits_processor: Tensor | None = None,
    *,
    decoder: GraphBody,
    eos_token_id: int,
    pad_token_id: int,
    encoder: GraphBody | None = None,
    init_decoder: GraphBody | None = None,
    model_type: int = _GPT,
    decoder_start_token_id: int = -1,
    no_repeat_ngram_size: int = 0,
    early_stopping: int = 0,
    vocab_size: int = -1,
    used_outputs: Sequence[bool],
) -> tuple[Tensor, ...]:
    # WhisperBeamSearch extends this operator, and begins with the same inputs.
    return whisper_beam_search(**locals())[:3]


@operator("WhisperBeamSearch", domain=MICROSOFT)
def whisper_beam_search(
    input_ids: Tensor,
    max_length: Tensor,
    min_length: Tensor | None = None,
    num_beams: Tensor | None = None,
    num_return_sequences: Tensor | None = None,
    length_penalty: Tensor | None = None,
    repetition_penalty: Tensor | None = None,
    vocab_mask: Tensor | None = None,
    prefix_vocab_mask: Tensor | None = None,
    attention_mask: Tensor | None = None,
    decoder_input_ids: Tensor | None = None,
    logits_processor: Tensor | None = None,
    cross_qk_layer_head: Tensor | None = None,
    extra_decoding_ids: Tensor | None = None,
    temperature: Tensor | None = None,
    *,
    decoder: GraphBody,
    eos_token_id: int,
    pad_token_id: int,
    encoder: GraphBody | None = None,
    init_decoder: GraphBody | None = None,
    model_type: int = _WHISPER,
    decoder_start_token_id: int = -1,
    no_repeat_ngram_size: int = 0,
    early_stopping: int = 0,
    vocab_size: int = -1,
    decoder_output_cross_qk: int = 0,
    translate_token_id: int = -1,
    transcribe_token_id: int = -1,
    start_of_lm_token_id: int = -1,
    no_speech_token_id: int = -1,
    no_timestamps_token_id: int = -1,
    beginning_timestamp_token_id: int = -1,
    used_outputs: Sequence[bool],
) -> tuple[Tensor, ...]:
    inputs = _checked_inputs(locals(), model_type)
    _, _, outputs_scores, outputs_cross_qk, outputs_no_speech = [*used_outputs, *[False] * 5][:5]
    if outputs_cross_qk and not decoder_output_cross_qk:
        raise errors.InvalidGraph("the output cross_qk needs decoder_output_cross_qk")
    model = _search_model(
        model_type, encoder, init_decoder, decoder, pad_token_id, bool(decoder_output_cross_qk)
    )
    timestamps = None
    if model_type == _WHISPER:
        banned = no_timestamps_token_id, start_of_lm_token_id
        tasks = decoder_start_token_id, translate_token_id, transcribe_token_id
        timestamps = TimestampRules(beginning_timestamp_token_id, eos_token_id, banned, tasks)
    strategy = BeamStrategy(
        LogitsProcessors(eos_token_id, no_repeat_ngram_size, timestamps=timestamps),
        pad_token_id,
        early_stopping == 1,
        outputs_scores,
        outputs_cross_qk,
        no_speech_token_id if outputs_no_speech else None,
    )
    sequences, *floats = run_search(
        model, strategy, inputs, start_token=decoder_start_token_id, vocab_size=vocab_size
    )
    dtype = next((inputs[name].dtype for name in _FLOAT_INPUTS if name in inputs), FLOAT32)
    sequences_scores, scores, cross_qk, no_speech = floats
    cross_qk = p.swap_axes(cross_qk, 2, 3) if outputs_cross_qk else cross_qk
    return (
        sequences,
        p.cast(sequences_scores, dtype),
        p.cast(scores, dtype),
        cross_qk,
        p.cast(no_speech, dtype),
    )


@operator("GreedySearch", domain=MICROSOFT)
def greedy_search(
    input_ids: Tensor,
    max_length: Tensor,
    min_length: Tensor | None = None,
    repetition_penalty: Tensor | None = None,
    vocab_mask: Tensor | None = None,
    prefix_vocab_mask: Tensor | None = None,
    attention_mask: Tensor | None = None,
    *,
    decoder: GraphBody,
    eos_token_id: int,
    pad_token_id: int,
    encoder: GraphBody | None = None,
    init_decoder: GraphBody | None = None,
    model_type: int = _GPT,
    decoder_start_token_id: int = -1,
    no_repeat_ngram_size: int = 0,
    vocab_size: int = -1,
) -> tuple[Tensor, ...]:
    inputs = _checked_inputs(locals(), model_type)
    model = _search_model(model_type, encoder, init_decoder, decoder, pad_token_id)
    strategy = GreedyStrategy(LogitsProcessors(eos_token_id, no_repeat_ngram_size), pad_token_id)
    return run_search(model, strategy, inputs, start_token=decoder_start_token_id, vocab_size=vocab_size)


@operator("Sampling", domain=MICROSOFT)
def sampling(
    input_ids: Tensor,
    max_length: Tensor,
    min_length: Tensor | None = None,
    repetition_penalty: Tensor | None = None,
    vocab_mask: Tensor | None = None,
    prefix_vocab_mask: Tensor | None = None,
    attention_mask: Tensor | None = None,
    presence_mask: Tensor | None = None,
    seed: Tensor | None = None,
    *,
    decoder: GraphBody,
    eos_token_id: int,
    pad_token_id: int,
    encoder: GraphBody | None = None,
    init_decoder: GraphBody | None = None,
    model_type: int = _GPT,
    decoder_start_token_id: int = -1,
    no_repeat_ngram_size: int = 0,
    vocab_size: int = -1,
    temperature: float = 1.0,
    top_p: float = 0.0,
    min_tokens_to_keep: int = 0,
    filter_value: float = -1e20,
    presence_penalty: float = 0.0,
    custom: int = 0,
    used_outputs: Sequence[bool],
) -> tuple[Tensor, ...]:
    inputs = _checked_inputs(locals(), model_type)
    model = _search_model(model_type, encoder, init_decoder, decoder, pad_token_id)
    strategy = SamplingStrategy(
        LogitsProcessors(eos_token_id, no_repeat_ngram_size, presence_penalty),
        pad_token_id,
        temperature if temperature > 0 else 1.0,
        top_p,
        1 if custom else min_tokens_to_keep,
        filter_value,
        any(used_outputs[1:]),
    )
    return run_search(model, strategy, inputs, start_token=decoder_start_token_id, vocab_size=vocab_size)


@operator("NGramRepeatBlock", domain=MICROSOFT)
def ngram_repeat_block(input_ids: Tensor, scores: Tensor, *, ngram_size: int) -> Tensor:
    p.expect(ngram_size > 0, f"ngram_size is {ngram_size}, but must be above 0")
    p.expect_type("input_ids", input_ids, INT64)
    p.expect_type("scores", scores, dtypes.FLOATS)
    p.expect_rank("input_ids", input_ids, 2)
    p.expect_rank("scores", scores, 2)
    p.expect_shape("scores", scores, (input_ids.shape[0], scores.shape[1]))
    return ban_repeated_ngrams(scores, input_ids, ngram_size, -np.inf)


def _checked_inputs(arguments: dict[str, object], model_type: int) -> Tensors:
    """Returns the tensors among an operator's arguments, by name, and checks their dtypes and shapes."""
    inputs = {name: x for name, x in arguments.items() if isinstance(x, Tensor)}
    source = inputs["input_ids"]
    for name, x in inputs.items():
        is_float = name in _FLOAT_INPUTS or (name == "input_ids" and model_type == _WHISPER)
        p.expect_type(name, x, (*dtypes.HALVES, FLOAT32) if is_float else INT32)
    p.expect_rank("input_ids", source, 3 if model_type == _WHISPER else 2)
    p.expect(source.size > 0, f"input_ids {dims.show(source.shape)} is empty")
    if model_type == _WHISPER:
        inputs.pop("attention_mask", None)  # Whisper's subgraphs take none
    else:
        inputs.pop("decoder_input_ids", None)  # as in onnxruntime, only Whisper reads it
    if "attention_mask" in inputs:
        p.expect_shape("attention_mask", inputs["attention_mask"], source.shape)
    for name in inputs.keys() & {"decoder_input_ids", "extra_decoding_ids"}:
        p.expect_rank(name, inputs[name], 2)
        p.expect_shape(name, inputs[name], (source.shape[0], inputs[name].shape[1]))
    if (prompt := inputs.get("decoder_input_ids")) is not None:
        p.expect(prompt.size > 0, "decoder_input_ids is empty")
    if (pairs := inputs.get("cross_qk_layer_head")) is not None:
        p.expect(pairs.shape[1:] == (2,), f"cross_qk_layer_head is {dims.show(pairs.shape)}, not [pairs, 2]")
    return inputs


def _search_model(
    model_type: int,
    encoder: GraphBody | None,
    init_decoder: GraphBody | None,
    decoder: GraphBody,
    pad_token: int,
    outputs_cross_qk: bool = False,
) -> SearchModel:
    if model_type == _GPT and not outputs_cross_qk:
        return GptModel(decoder, init_decoder, pad_token)
    if model_type not in (_T5, _WHISPER):
        raise errors.InvalidGraph(f"model_type is {model_type}, not 0 (GPT-2), 1 (T5) or 2 (Whisper)")
    if encoder is None:
        raise errors.InvalidGraph(f"model_type {model_type} needs an encoder")
    return EncoderDecoderModel(
        encoder, decoder, pad_token, is_whisper=model_type == _WHISPER, outputs_cross_qk=outputs_cross_qk
    )
