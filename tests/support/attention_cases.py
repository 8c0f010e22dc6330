"""Builds GroupQueryAttention calls, runs them, and checks them against the float64 reference."""

from dataclasses import dataclass, field, replace

import ml_dtypes
import numpy as np
from onnx import helper

from gpurt import OrtValue
from tests import support
from tests.support.attention_reference import group_query_attention

FLOAT32, FLOAT16, BFLOAT16 = map(np.dtype, (np.float32, np.float16, ml_dtypes.bfloat16))
LAYOUTS = ("BNSH", "BNHS")
INPUTS = (
    *("query", "key", "value", "past_key", "past_value", "seqlens_k", "total_sequence_length"),
    *("cos_cache", "sin_cache", "position_ids", "attention_bias", "head_sink", "k_scale", "v_scale"),
    *("q_norm_weight", "k_norm_weight", "query_seqlens"),
)
BOTH = ("key", "value")
# Absolute and relative, for inputs of unit variance. The half types get three of their own roundings: of
# the rotated heads, the weights and the result.
TOLERANCES = {FLOAT32: 2e-5, FLOAT16: 3 * 2.0**-10, BFLOAT16: 3 * 2.0**-7}


@dataclass(frozen=True)
class Case:
    inputs: dict = field(repr=False)  # with the value cache as BNSH, whatever the layout
    attributes: dict
    layout: str = "BNSH"
    shared: tuple = ()  # of "key" and "value": the caches whose past and present are one buffer

    def changed(self, **changes):
        """The case with other inputs or attributes. None removes one."""
        inputs = self.inputs | {name: new for name, new in changes.items() if name in INPUTS}
        attributes = self.attributes | {name: new for name, new in changes.items() if name not in INPUTS}
        return replace(self, inputs=_without_none(inputs), attributes=_without_none(attributes))

    @property
    def outputs(self):
        return ["output", "present_key", "present_value", "output_qk"][
            : 3 + bool(self.attributes.get("qk_output"))
        ]

    @property
    def config(self):
        return {"session.gqa_value_layout": self.layout}

    def model(self, outputs=None):
        names = [name if name in self.inputs else "" for name in INPUTS]
        while not names[-1]:
            names.pop()
        outputs = outputs or self.outputs
        node = helper.make_node(
            "GroupQueryAttention", names, outputs, "attention", domain=support.MICROSOFT, **self.attributes
        )
        return support.make_model([node], self.inputs, outputs)

    def session(self, provider):
        return support.session(self.model(), provider, self.config)

    def laid_out(self, name, array):
        """Converts between BNSH and the case's layout, in either direction."""
        is_transposed = self.layout == "BNHS" and name.endswith("_value")
        return np.ascontiguousarray(array.swapaxes(2, 3)) if is_transposed else array

    def feeds(self):
        return {name: self.laid_out(name, array) for name, array in self.inputs.items()}

    def bind(self, session):
        """A binding, and the buffers that it shares between past and present."""
        device = "cuda" if support.CUDA in session.get_providers() else "cpu"
        binding, feeds = session.io_binding(), self.feeds()
        buffers = {
            side: OrtValue.ortvalue_from_numpy(feeds[f"past_{side}"].copy(), device) for side in self.shared
        }
        for name, array in feeds.items():
            binding.bind_cpu_input(name, array)
        for name in self.outputs:
            binding.bind_output(name)
        for side, buffer in buffers.items():
            binding.bind_ortvalue_input(f"past_{side}", buffer)
            binding.bind_ortvalue_output(f"present_{side}", buffer)
        return binding, buffers

    def run(self, session):
        """The outputs, with the value cache as BNSH."""
        if self.shared:
            binding, _ = self.bind(session)
            session.run_with_iobinding(binding)
            results = binding.copy_outputs_to_cpu()
        else:
            results = session.run(None, self.feeds())
        return [self.laid_out(name, array) for name, array in zip(self.outputs, results, strict=True)]

    def check(self, results):
        expected = group_query_attention(self.inputs, self.attributes)
        wanted = [expected.output]
        for side, present in zip(BOTH, expected[1:3], strict=True):
            rest = self.inputs[f"past_{side}"].astype(np.float64) if side in self.shared else 0
            wanted.append(np.where(np.isnan(present), rest, present))
        wanted += [] if expected.output_qk is None else [expected.output_qk]
        dtype = self.inputs["query"].dtype
        for name, got, right in zip(self.outputs, results, wanted, strict=True):
            assert (got.dtype, got.shape) == (dtype, right.shape), name
            tolerance = 0 if name == "present_value" else TOLERANCES[dtype]
            np.testing.assert_allclose(got.astype(np.float64), right, tolerance, tolerance, err_msg=name)
        # An average over many keys is small, and could be badly wrong within the absolute tolerance.
        error = np.linalg.norm(results[0].astype(np.float64) - expected.output)
        assert error <= TOLERANCES[dtype] / 2 * np.linalg.norm(expected.output)

    def verify(self, provider):
        self.check(self.run(self.session(provider)))


def make_case(
    held,
    width=1,
    *,
    dtype=FLOAT32,
    heads=(4, 2),
    size=64,
    capacity=None,
    counts=None,
    layout="BNSH",
    shared=(),
    packed=False,
    borrowed=False,
    pairs=0,
    position_ids=False,
    bias=None,
    sinks=False,
    norms=False,
    seed=0,
    **attributes,
):
    """A call after which each entry holds `held` tokens. With no `capacity` the cache grows.

    `pairs` is the width of the rotary tables, and `bias` says along which of (batch, heads) a bias varies.
    The rows of the past that are not live hold NaN.
    """
    rng = np.random.default_rng(seed)
    held = np.array(held, np.int32, ndmin=1)
    batch, (query_heads, groups) = len(held), heads
    starts = held - (np.minimum(held, width) if counts is None else counts)
    total = int(starts.max()) + width
    if capacity is None:
        capacity = total if borrowed else total - width

    def normal(*shape):
        return rng.standard_normal(shape, np.float32).astype(dtype)

    inputs = {"query": normal(batch, width, (query_heads + 2 * groups * packed) * size)}
    for side in BOTH:
        if not packed:
            inputs[side] = normal(batch, 0 if borrowed else width, groups * size)
        inputs[f"past_{side}"] = past = np.full((batch, groups, capacity, size), np.nan, dtype)
        for entry, live in enumerate(held if borrowed else starts):
            past[entry, :, :live] = normal(groups, live, size)
    inputs |= {"seqlens_k": held - 1, "total_sequence_length": np.array(total, np.int32)}
    if counts is not None:
        inputs["query_seqlens"] = np.array(counts, np.int32)
    if pairs:
        angles = rng.uniform(0, 2 * np.pi, (total + 7 * position_ids, pairs))
        inputs |= {"cos_cache": np.cos(angles).astype(dtype), "sin_cache": np.sin(angles).astype(dtype)}
        attributes["do_rotary"] = 1
        if position_ids:
            inputs["position_ids"] = rng.integers(0, len(angles) - width, (batch, width))
    if bias is not None:
        inputs["attention_bias"] = normal(
            batch if bias[0] else 1, query_heads if bias[1] else 1, width, total
        )
    if sinks:
        inputs["head_sink"] = normal(query_heads)
    if norms:
        inputs |= {f"{side}_norm_weight": rng.uniform(0.5, 1.5, size).astype(dtype) for side in "qk"}
    return Case(inputs, {"num_heads": query_heads, "kv_num_heads": groups, **attributes}, layout, shared)


def random_case(seed, *, size, longest=200, groupings=((4, 2), (3, 3), (6, 1)), **fixed):
    """A random kind of step and of cache, with random features. `fixed` overrides what is drawn."""
    rng = np.random.default_rng(seed)

    def pick(*options):
        return options[rng.integers(len(options))]

    def sometimes(one_in=3):
        return bool(rng.integers(one_in) == 0)

    batch, width, counts = pick(1, 2, 3), int(rng.integers(2, min(longest, 150))), None
    kind = pick("decode", "decode", "first prompt", "later chunk", "padded chunk", "borrowed")
    if kind == "decode":
        width, held = 1, rng.integers(1, longest, batch)
    elif kind == "first prompt":
        held = rng.permutation([width, *rng.integers(1, width + 1, batch - 1)])
    elif kind == "padded chunk":
        width = pick(1, width)
        counts = rng.integers(0, width + 1, batch)
        held = counts + rng.integers(1, longest, batch)
    else:
        width = pick(1, width) if kind == "borrowed" else width
        held = [width + rng.integers(1, longest)]

    drawn = {"heads": pick(*groupings), "counts": counts, "borrowed": kind == "borrowed"}
    drawn |= {"packed": kind != "borrowed" and sometimes(), "sinks": sometimes(), "norms": sometimes()}
    if not sometimes():
        spare = int(max(held) + width + rng.integers(0, 90))
        drawn |= {
            "capacity": pick(spare, spare + -spare % 8),
            "shared": pick((), BOTH, BOTH, ("key",), ("value",)),
        }
    if size % 16 == 0 and not sometimes():
        drawn |= {"pairs": pick(size // 2, 8 * int(rng.integers(1, size // 16 + 1)))}
        drawn |= {"rotary_interleaved": pick(0, 1), "position_ids": sometimes()}
    if sometimes():
        drawn["local_window_size"] = pick(1, 5, int(rng.integers(1, longest)))
    elif counts is None and sometimes(4):
        drawn["causal"] = 0
    optional = {
        "bias": (pick(False, True), pick(False, True)),
        "scale": float(np.float32(rng.uniform(0.5, 1.2) * size**-0.5)),
        "softcap": pick(1.5, 30.0),
        "smooth_softmax": 1,
        "qk_norm_epsilon": 0.25,
        "k_norm_epsilon": 0.5,
    }
    drawn |= {name: setting for name, setting in optional.items() if sometimes(4)}
    return make_case(held, width, size=size, seed=seed, **drawn | fixed)


def _without_none(mapping):
    return {name: value for name, value in mapping.items() if value is not None}
