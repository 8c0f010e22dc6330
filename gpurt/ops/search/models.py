"""Feeds a search's subgraphs in onnxruntime's conventions for GPT-2, T5 and Whisper.

These methods are traced. They read a step's tensors by name: the node's inputs, the `sequences` so far as
[batch, beams, length], and the state that the model returned earlier.
"""

import abc
from collections.abc import Mapping, Sequence
from typing import TypeAlias

from gpurt import dtypes, errors
from gpurt import prims as p
from gpurt.dims import Dim
from gpurt.dtypes import INT32
from gpurt.prims import Tensor
from gpurt.prims.host_tasks import GraphBody

Tensors: TypeAlias = dict[str, Tensor]

_GPT_INPUTS = ("input_ids", "position_ids", "attention_mask")
_ENCODER_STATE = ("encoder_input_ids", "encoder_attention_mask", "encoder_hidden_states")
_SHARED_BUFFER_INPUTS = ("past_sequence_length", "beam_width", "cache_indirection")


class SearchSubgraph:
    """A subgraph attribute that a step's plan inlines. Its captures are among the step's tensors."""

    def __init__(self, role: str, body: GraphBody) -> None:
        self.role, self.body = role, body
        self.captures = {f"{role} capture {index}": x for index, x in enumerate(body.captures)}

    def __call__(self, arguments: Sequence[Tensor], step: Tensors) -> tuple[Tensor, ...]:
        declared = (self.body.declared_input(index)[0] for index in range(len(arguments)))
        converted = (p.cast(x, dtype or x.dtype) for x, dtype in zip(arguments, declared, strict=True))
        return self.body.with_captures([step[name] for name in self.captures])(*converted)

    def expect(self, condition: bool, requirement: str) -> None:
        """Raises `InvalidGraph` unless the subgraph's inputs and outputs meet a requirement."""
        if not condition:
            raise errors.InvalidGraph(
                f"the {self.role} must {requirement}, but maps "
                f"{list(self.body.input_names)} to {list(self.body.output_names)}"
            )


class DecoderSubgraph(SearchSubgraph):
    """A subgraph from tokens and past KV caches to logits and present KV caches."""

    def __init__(self, role: str, body: GraphBody, other_inputs: Sequence[str]) -> None:
        super().__init__(role, body)
        names = body.input_names
        self.expect("input_ids" in names, "take input_ids")
        self.caches = [name for name in names if name not in (*other_inputs, *_SHARED_BUFFER_INPUTS)]
        self.has_shared_buffers = "past_sequence_length" in names  # its caches have room for max_length
        self.follows_beams = "cache_indirection" in names  # its caches need no reordering

    def run(self, feeds: Mapping[str, Tensor], past_length: Dim, step: Tensors) -> tuple[Tensor, ...]:
        """Traces the subgraph on `feeds`, and on the inputs that go with shared buffers."""
        feeds = {**feeds, "past_sequence_length": p.sizes([past_length], INT32)}
        if self.follows_beams:
            if "cache_indirection" not in feeds:  # a prompt runs once for all its beams
                shape = feeds["input_ids"].shape[0], 1, self.capacity(0, step)
                feeds["cache_indirection"] = p.full(shape, 0, INT32)
            feeds["beam_width"] = p.sizes([feeds["cache_indirection"].shape[1]], INT32)
        missing = [name for name in self.body.input_names if name not in feeds]
        self.expect(not missing, f"not take {' or '.join(missing)} in this model")
        return self([feeds[name] for name in self.body.input_names], step)

    def capacity(self, length: Dim, step: Tensors) -> Dim:
        """Returns the positions in a KV cache that holds `length` tokens."""
        return p.known_dims(step["max_length"])[0] if self.has_shared_buffers else length


class SearchModel(abc.ABC):
    """The subgraphs of a search node. Its state has a row for each beam, and stays on the device."""

    decoder: DecoderSubgraph
    subgraphs: Sequence[SearchSubgraph]
    self_caches: Sequence[str]  # the state that each step replaces
    fixed_state: Sequence[str]  # the state that the prompt determines
    shared_state: Sequence[str] = ()  # likewise, but with one row for all of a prompt's beams
    prompt_input: str  # the node's input that the generated sequences start with
    cache_batch_axis: int

    @abc.abstractmethod
    def prefill(self, step: Tensors) -> Tensors:
        """Runs the prompts. Returns `logits` and all the state, with one row for each prompt."""

    @abc.abstractmethod
    def decode(self, step: Tensors) -> Tensors:
        """Runs each beam's last token. Returns `logits`, the self-attention caches and any `cross_qk`."""


class GptModel(SearchModel):
    """A decoder-only model, with one cache [2, batch, heads, length, head size] for each layer."""

    prompt_input, cache_batch_axis = "input_ids", 1
    fixed_state = ("prompt mask", "prompt tokens")

    def __init__(self, decoder: GraphBody, init_decoder: GraphBody | None, pad_token: int) -> None:
        self.decoder = DecoderSubgraph("decoder", decoder, _GPT_INPUTS)
        self._first = (
            DecoderSubgraph("init_decoder", init_decoder, _GPT_INPUTS) if init_decoder else self.decoder
        )
        self.subgraphs, self.self_caches = (self._first, self.decoder), self.decoder.caches
        self._pad_token = pad_token
        for each in (self.decoder, self._first):
            fits = len(each.caches) == each.body.output_count - 1 == len(self.self_caches)
            each.expect(fits, "return logits, and a present for each of the decoder's pasts")
        agrees = self._first.has_shared_buffers == self.decoder.has_shared_buffers
        self._first.expect(agrees, "take past_sequence_length exactly if the decoder does")

    def prefill(self, step: Tensors) -> Tensors:
        tokens = step["input_ids"]
        # Positions skip the pad tokens, whatever the attention mask says.
        is_token = p.cast(~p.equal(tokens, self._pad_token), INT32)
        counts, mask = p.running_sum(is_token), step.get("attention_mask", is_token)
        feeds = {"input_ids": tokens, "position_ids": (counts - 1) * is_token, "attention_mask": mask}
        feeds |= {name: self._empty_cache(name, step) for name in self._first.caches}
        logits, *presents = self._first.run(feeds, 0, step)
        state = {"prompt mask": mask, "prompt tokens": p.narrow(counts, 1, tokens.shape[1] - 1, 1)}
        return {"logits": logits, **state, **dict(zip(self.self_caches, presents, strict=True))}

    def decode(self, step: Tensors) -> Tensors:
        tokens, mask = beam_rows(step["sequences"]), step["prompt mask"]
        length = tokens.shape[1]
        position, prompt_length = p.iota(length), mask.shape[1]
        prompt_mask = p.gather(mask, p.minimum(position, prompt_length - 1), 1)
        feeds = {
            "input_ids": p.narrow(tokens, 1, length - 1, 1),
            "position_ids": step["prompt tokens"] + (length - 1 - prompt_length),
            "attention_mask": p.where(position < prompt_length, prompt_mask, 1),
        }
        results = self.decoder.run(step | feeds, length - 1, step)
        return dict(zip(("logits", *self.self_caches), results, strict=True))

    def _empty_cache(self, name: str, step: Tensors) -> Tensor:
        body = self._first.body
        dtype, shape = body.declared_input(body.input_names.index(name))
        if dtype is None or shape is None or len(shape) != 5 or not (shape[2] and shape[4]):
            raise errors.InvalidGraph(
                f"the {self._first.role} must declare {name!r} as [2, batch, heads, length, head size], "
                "with numbers for the heads and their size"
            )
        return p.full(
            (2, step["input_ids"].shape[0], shape[2], self._first.capacity(0, step), shape[4]), 0, dtype
        )


class EncoderDecoderModel(SearchModel):
    """T5 or Whisper, with separate key and value caches [batch, heads, length, head size].

    The encoder returns the cross-attention caches. If it also runs the decoder's prompt, then logits, its
    hidden states and the self-attention caches come before those.
    """

    prompt_input, cache_batch_axis = "decoder_input_ids", 0

    def __init__(
        self,
        encoder: GraphBody,
        decoder: GraphBody,
        pad_token: int,
        *,
        is_whisper: bool,
        outputs_cross_qk: bool,
    ) -> None:
        self._encoder = SearchSubgraph("encoder", encoder)
        self.decoder = DecoderSubgraph("decoder", decoder, ("input_ids", *_ENCODER_STATE))
        self.subgraphs = self._encoder, self.decoder
        self._pad_token, self._is_whisper, self._outputs_cross_qk = pad_token, is_whisper, outputs_cross_qk
        caches = self.decoder.caches
        layers = len(caches) // 4
        self.decoder.expect(
            0 < 4 * layers == len(caches) and decoder.output_count == 1 + (2 + outputs_cross_qk) * layers,
            "take four caches for each layer, and return logits and each layer's two self-attention caches"
            + (", and then each layer's cross QK" if outputs_cross_qk else ""),
        )
        self.self_caches, self._cross_caches = caches[: 2 * layers], caches[2 * layers :]
        self.fixed_state = [name for name in _ENCODER_STATE if name in decoder.input_names]
        if outputs_cross_qk:  # such attention is not fused, and so needs a copy for each beam
            self.fixed_state += self._cross_caches
        else:
            self.shared_state = self._cross_caches
        runs_prompt = "logits" in encoder.output_names[:1]
        self._encoder_outputs = (
            ["logits", "encoder_hidden_states", *caches] if runs_prompt else self._cross_caches
        )
        inputs, outputs = 2 - is_whisper + runs_prompt, len(self._encoder_outputs)
        fits = encoder.input_count in (inputs, 3 - is_whisper) and encoder.output_count == outputs
        self._encoder.expect(fits, f"have {inputs} inputs and {outputs} outputs")
        shape = decoder.declared_input(decoder.input_names.index("input_ids"))[1]
        # As in onnxruntime, the decoder gets every token so far unless it declares that it takes one.
        self._takes_whole_sequence = shape is not None and shape[1:] != (1,)

    def prefill(self, step: Tensors) -> Tensors:
        source, prompt = step["input_ids"], p.select(step["sequences"], 1, 0)
        state = {"encoder_input_ids": source}
        if not self._is_whisper:
            # Only the pad tokens on the left are masked, since T5 pads with its start token.
            started = p.running_sum(p.cast(~p.equal(source, self._pad_token), INT32)) > 0
            state["encoder_attention_mask"] = step.get("attention_mask", p.cast(started, INT32))
        results = self._encoder([*state.values(), prompt][: self._encoder.body.input_count], step)
        state |= zip(self._encoder_outputs, results, strict=True)
        for name in self._cross_caches:
            p.expect_rank("a cross-attention cache", state[name], 4)
        if self._outputs_cross_qk:  # the prompt has none, but a search that ends at once needs its shape
            keys = (state[name] for name in self._cross_caches[::2])
            zeros = [p.full((*key.shape[:2], 1, key.shape[2]), 0, dtypes.FLOAT32) for key in keys]
            state["cross_qk"] = _alignment_heads(zeros, step.get("cross_qk_layer_head"))
        if "logits" in state:
            return state | {name: self._with_capacity(state[name], step) for name in self.self_caches}
        for name, cross in zip(self.self_caches, self._cross_caches, strict=True):
            state[name] = self._with_capacity(p.narrow(state[cross], 2, 0, 0), step)
        results = self.decoder.run(state | {"input_ids": prompt}, 0, step)
        return state | dict(zip(("logits", *self.self_caches), results, strict=False))

    def decode(self, step: Tensors) -> Tensors:
        tokens = beam_rows(step["sequences"])
        past_length = tokens.shape[1] - 1
        if not self._takes_whole_sequence:
            tokens = p.narrow(tokens, 1, past_length, 1)
        results = self.decoder.run(step | {"input_ids": tokens}, past_length, step)
        named = dict(zip(("logits", *self.self_caches), results, strict=False))
        if self._outputs_cross_qk:
            named["cross_qk"] = _alignment_heads(results[len(named) :], step.get("cross_qk_layer_head"))
        return named

    def _with_capacity(self, cache: Tensor, step: Tensors) -> Tensor:
        """Pads a cache to the length that the decoder takes."""
        p.expect_rank("a self-attention cache", cache, 4)
        batch, heads, length, size = cache.shape
        room = self.decoder.capacity(length, step) - length
        return p.concat([cache, p.full((batch, heads, room, size), 0, cache.dtype)], 2)


def beam_rows(x: Tensor) -> Tensor:
    """Reshapes [batch, beams, n] to [batch * beams, n]."""
    return p.reshape(x, (x.shape[0] * x.shape[1], x.shape[2]))


def repeat_for_beams(x: Tensor, beams: Dim, axis: int = 0) -> Tensor:
    """Repeats each slice along `axis`, like numpy's `repeat`."""
    before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    copies = p.broadcast(p.unsqueeze(x, axis + 1), (*before, size, beams, *after))
    return p.reshape(copies, (*before, size * beams, *after))


def _alignment_heads(layers: Sequence[Tensor], pairs: Tensor | None) -> Tensor:
    """Returns the last token's cross QK [rows, pairs, frames] for (layer, head) pairs, by default all."""
    for scores in layers:
        p.expect_rank("a cross QK output", scores, 4)
    stacked = p.concat([p.unsqueeze(p.select(x, 2, x.shape[2] - 1), 1) for x in layers], 1)
    rows, count, heads, frames = stacked.shape
    if pairs is None:
        return p.cast(p.reshape(stacked, (rows, count * heads, frames)), dtypes.FLOAT32)
    chosen = p.gather_at(stacked, [p.iota(rows, 0, 2), p.select(pairs, 1, 0), p.select(pairs, 1, 1)])
    return p.cast(chosen, dtypes.FLOAT32)
