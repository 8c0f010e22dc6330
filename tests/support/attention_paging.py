"""Builds PagedAttention calls, and checks them against the float64 reference, one sequence at a time."""

from dataclasses import dataclass, field, replace

import numpy as np
from onnx import helper

from gpurt import OrtValue
from tests import support
from tests.support.attention_cases import BOTH, FLOAT32, TOLERANCES
from tests.support.attention_reference import dequantized, group_query_attention

INPUTS = (
    *("query", "key", "value", "key_cache", "value_cache", "cumulative_sequence_length", "past_seqlens"),
    *("block_table", "cos_cache", "sin_cache", "slot_mapping", "head_sink", "q_norm_weight", "k_norm_weight"),
    *("k_scale", "v_scale", "attention_metadata"),
)
OUTPUTS = ("output", "key_cache_out", "value_cache_out")
_WEIGHTS = ("cos_cache", "sin_cache", "head_sink", "q_norm_weight", "k_norm_weight", "k_scale", "v_scale")


@dataclass(frozen=True)
class PagedCase:
    inputs: dict = field(repr=False)
    attributes: dict
    in_place: bool = True

    def changed(self, **changes):
        """The case with other inputs or attributes."""
        inputs = self.inputs | {name: new for name, new in changes.items() if name in INPUTS}
        attributes = self.attributes | {name: new for name, new in changes.items() if name not in INPUTS}
        return replace(self, inputs=inputs, attributes=attributes)

    def model(self):
        names = [name if name in self.inputs else "" for name in INPUTS]
        node = helper.make_node(
            "PagedAttention", names, OUTPUTS, "attention", domain=support.MICROSOFT, **self.attributes
        )
        return support.make_model([node], self.inputs, OUTPUTS)

    def session(self, provider):
        return support.session(self.model(), provider)

    def bind(self, session):
        """A binding, and the two caches, which are each bound as past and present."""
        device = "cuda" if support.CUDA in session.get_providers() else "cpu"
        binding = session.io_binding()
        for name, array in self.inputs.items():
            binding.bind_cpu_input(name, array)
        binding.bind_output("output")
        caches = [OrtValue.ortvalue_from_numpy(self.inputs[f"{side}_cache"].copy(), device) for side in BOTH]
        for side, cache in zip(BOTH, caches, strict=True):
            binding.bind_ortvalue_input(f"{side}_cache", cache)
            binding.bind_ortvalue_output(f"{side}_cache_out", cache)
        return binding, caches

    def run(self, session):
        if not self.in_place:
            return session.run(None, self.inputs)
        binding, _ = self.bind(session)
        session.run_with_iobinding(binding)
        return binding.copy_outputs_to_cpu()

    def expected(self):
        """The output and both caches, dequantized, from each sequence's own unpaged call."""
        x, starts = self.inputs, self.inputs["cumulative_sequence_length"]
        attributes = self.attributes | {"causal": self.attributes.get("is_causal", 1)}
        outputs, caches = [], {side: self._real(side, x[f"{side}_cache"]) for side in BOTH}
        block_size = x["key_cache"].shape[1]
        for sequence, past in enumerate(x["past_seqlens"]):
            tokens = slice(starts[sequence], starts[sequence + 1])
            at = np.arange(past + tokens.stop - tokens.start)
            slots = x["block_table"][sequence, at // block_size], at % block_size
            inputs = {name: x[name] for name in _WEIGHTS if name in x}
            inputs |= {name: x[name][None, tokens] for name in ("query", *BOTH) if name in x}
            inputs |= {f"past_{side}": x[f"{side}_cache"][slots].swapaxes(0, 1)[None] for side in BOTH}
            inputs |= {"seqlens_k": at[-1:], "total_sequence_length": at[-1:] + 1}
            unpaged = group_query_attention(inputs, attributes)
            outputs.append(unpaged.output[0])
            for side, present in zip(BOTH, unpaged[1:3], strict=True):
                caches[side][slots[0][past:], slots[1][past:]] = present[0, :, past:].swapaxes(0, 1)
        return np.concatenate(outputs), *caches.values()

    def check(self, results):
        output, keys, values = self.expected()
        dtype = self.inputs["query"].dtype
        tolerance = TOLERANCES[dtype]
        assert (results[0].dtype, results[0].shape) == (dtype, output.shape)
        np.testing.assert_allclose(results[0].astype(np.float64), output, tolerance, tolerance)
        assert np.linalg.norm(results[0].astype(np.float64) - output) <= tolerance / 2 * np.linalg.norm(
            output
        )
        np.testing.assert_allclose(self._real("key", results[1]), keys, tolerance, tolerance)
        np.testing.assert_array_equal(self._real("value", results[2]), values)

    def verify(self, provider):
        self.check(self.run(self.session(provider)))

    def _real(self, side, cache):
        scales = self.inputs.get(f"{side[0]}_scale")
        return cache.astype(np.float64) if scales is None else dequantized(cache, np.squeeze(scales))


def make_paged_case(
    sequences,
    *,
    dtype=FLOAT32,
    heads=(4, 2),
    size=64,
    block_size=16,
    shuffled=True,
    in_place=True,
    packed=False,
    pairs=0,
    sinks=False,
    norms=False,
    stored=None,
    seed=0,
    **attributes,
):
    """A step for `sequences`, each (past tokens, new tokens). `stored` is the type of a quantized cache.

    Slots that are not visible hold NaN, and blocks that are not visible are unmapped.
    """
    rng, (query_heads, groups) = np.random.default_rng(seed), heads
    pasts, counts = np.array(sequences, np.int32).T
    used = -(-(pasts + counts) // block_size)
    free = list(rng.permutation(used.sum() + 2) if shuffled else range(used.sum() + 2))

    def normal(*shape):
        return rng.standard_normal(shape, np.float32).astype(dtype)

    inputs = {"query": normal(counts.sum(), (query_heads + 2 * groups * packed) * size)}
    inputs |= {} if packed else {side: normal(counts.sum(), groups * size) for side in BOTH}
    caches = np.full((2, len(free), block_size, groups, size), np.nan, dtype)
    table = np.full((len(pasts), used.max() + 1), -1, np.int32)
    for row, past, blocks in zip(table, pasts, used, strict=True):
        first = max(past + 1 - attributes.get("local_window_size", past + 1), 0)
        row[first // block_size : blocks] = [free.pop(0) for _ in range(first // block_size, blocks)]
        at = np.arange(first, past)
        caches[:, row[at // block_size], at % block_size] = normal(2, len(at), groups, size)
    if stored is not None:
        is_int4 = stored == np.uint8
        codes = rng.integers(0, 256, (*caches.shape[:-1], size // (1 + is_int4)), np.uint8)
        caches = (codes if np.dtype(stored).kind in "iu" else codes & 0xBF).view(stored)
        step = 0.25 if is_int4 else 1 / 64 if stored == np.int8 else 1
        for side in "kv":  # powers of two, which leave dequantized values exact
            inputs[f"{side}_scale"] = np.float32(step * 2.0 ** rng.integers(-1, 1, (groups, 1, size)))
            attributes |= {f"{side}_quant_type": "PER_CHANNEL", f"{side}_cache_dtype": "int4" * is_int4}
    inputs |= {
        "key_cache": caches[0],
        "value_cache": caches[1],
        "block_table": table,
        "past_seqlens": pasts.copy(),
    }
    inputs["cumulative_sequence_length"] = np.cumsum([0, *counts], dtype=np.int32)
    if pairs:
        angles = rng.uniform(0, 2 * np.pi, ((pasts + counts).max(), pairs))
        inputs |= {"cos_cache": np.cos(angles).astype(dtype), "sin_cache": np.sin(angles).astype(dtype)}
        attributes["do_rotary"] = 1
    if sinks:
        inputs["head_sink"] = normal(query_heads)
    if norms:
        inputs |= {f"{side}_norm_weight": rng.uniform(0.5, 1.5, size).astype(dtype) for side in "qk"}
    return PagedCase(inputs, {"num_heads": query_heads, "kv_num_heads": groups, **attributes}, in_place)


def random_paged_case(seed, *, size, **fixed):
    """A random mix of sequences, with random features. `fixed` overrides what is drawn."""
    rng = np.random.default_rng(seed)

    def pick(*options):
        return options[rng.integers(len(options))]

    longest_chunk = pick(1, 1, 6, 150)
    sequences = [
        (
            pick(0, rng.integers(200), rng.integers(900)),
            pick(1, rng.integers(longest_chunk) + 1, longest_chunk),
        )
        for _ in range(pick(1, 2, 5))
    ]
    drawn = {"heads": pick((4, 2), (3, 3), (6, 1)), "block_size": pick(16, 32, 256)}
    drawn |= {name: pick(False, True) for name in ("shuffled", "in_place", "packed", "sinks", "norms")}
    if size % 16 == 0:
        drawn |= {"pairs": pick(0, 8, size // 2), "rotary_interleaved": pick(0, 1)}
    drawn |= pick({}, {}, {"local_window_size": pick(1, 5, 100)}, {"is_causal": 0})
    drawn |= pick({}, {}, {"softcap": 1.5}, {"scale": 0.125, "qk_norm_epsilon": 0.25})
    return make_paged_case(sequences, size=size, seed=seed, **drawn | fixed)


class PagedDecoder:
    """Drives a paged decoder by hand. Sequence i has every `sequences`-th block, from block i on."""

    def __init__(self, session, head_size, sequences, blocks_each, block_size=16):
        self.session, self.binding, self.lengths = session, session.io_binding(), [0] * sequences
        self.table = np.arange(sequences * blocks_each, dtype=np.int32).reshape(-1, sequences).T
        self.inputs = {each.name: each for each in session.get_inputs()}
        device = "cuda" if support.CUDA in session.get_providers() else "cpu"
        self.binding.bind_output("logits")
        for name, cache in self.inputs.items():
            if name.startswith("past_key_values"):
                size = cache.shape[3] if isinstance(cache.shape[3], int) else head_size
                shape = (self.table.size, block_size, cache.shape[2], size)
                dtype = np.float16 if cache.type == "tensor(float16)" else np.float32
                buffer = OrtValue.ortvalue_from_numpy(np.full(shape, np.nan, dtype), device)
                self.binding.bind_ortvalue_input(name, buffer)
                self.binding.bind_ortvalue_output(name.replace("past_key_values", "present"), buffer)

    def feed(self, new_tokens):
        """The packed logits for `new_tokens`, a list of them for each sequence that takes part, by index."""
        starts = np.cumsum([0, *map(len, new_tokens.values())], dtype=np.int32)
        pasts = [self.lengths[sequence] for sequence in new_tokens]
        feeds = {
            "input_ids": np.concatenate(list(new_tokens.values()), dtype=np.int64),
            "cumulative_sequence_lengths": starts,
            "past_sequence_lengths": np.int32(pasts),
            **dict.fromkeys(("block_table", "block_table_windowed"), self.table[list(new_tokens)]),
            "attention_metadata": np.zeros(3, np.int32),
            "position_ids": np.arange(starts[-1]) + np.repeat(pasts - starts[:-1], np.diff(starts)),
        }
        for name in feeds.keys() & self.inputs.keys():
            self.binding.bind_cpu_input(name, np.ascontiguousarray(feeds[name]))
        self.session.run_with_iobinding(self.binding)
        for sequence, tokens in new_tokens.items():
            self.lengths[sequence] += len(tokens)
        return self.binding.get_outputs()[0].numpy().astype(np.float32)
