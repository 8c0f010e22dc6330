"""The decoder's graph, node for node as onnxruntime-genai's model builder lays it out.

Keeping to that form means that one set of fusions serves both kinds of model.
"""

import json
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import onnx

from gpurt.llm.writer.architecture import Architecture
from gpurt.llm.writer.onnx_file import DATA_FILE, MICROSOFT, MODEL_FILE, OnnxFile
from gpurt.llm.writer.precision import BLOCK_SIZE, Array, Int4Matrix, Precision, cast, transposed
from gpurt.llm.writer.rotary import rotary_tables

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"


class WeightSource(Protocol):
    """Supplies tensors one at a time, under transformers' names. A matrix is [outputs, inputs]."""

    def dense(self, name: str, shape: tuple[int, ...]) -> Array:
        """The tensor, in any float type."""

    def quantized(self, name: str, shape: tuple[int, int], dtype: np.dtype[Any]) -> Int4Matrix:
        """The matrix in 4 bits, with scales of type `dtype`."""


def write_model(
    folder: Path, architecture: Architecture, precision: Precision, weights: WeightSource
) -> Path:
    """Writes the graph, its weights and its sizes into `folder`, and returns the graph's path."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / DATA_FILE).open("wb") as data:
        file = OnnxFile(data)
        _DecoderWriter(file, architecture, precision, weights).write()
    onnx.save(file.model, folder / MODEL_FILE)
    (folder / "genai_config.json").write_text(json.dumps(_genai_config(architecture), indent=2))
    return folder / MODEL_FILE


def _genai_config(architecture: Architecture) -> dict[str, Any]:
    """The part of the builder's configuration file that describes the graph."""
    return {
        "model": {
            "context_length": architecture.max_positions,
            "vocab_size": architecture.vocab_size,
            "decoder": {
                "filename": MODEL_FILE,
                "head_size": architecture.head_size,
                "hidden_size": architecture.hidden_size,
                "num_attention_heads": architecture.heads,
                "num_hidden_layers": architecture.layers,
                "num_key_value_heads": architecture.kv_heads,
            },
        },
        "search": {"past_present_share_buffer": True},
    }


class _DecoderWriter:
    """Emits a decoder's nodes and weights. Each method returns the names of the values it adds."""

    def __init__(
        self, file: OnnxFile, arch: Architecture, precision: Precision, weights: WeightSource
    ) -> None:
        self.file = file
        self.arch = arch
        self.dtype = precision.dtype
        self.int4 = precision.int4
        self.weights = weights

    def write(self) -> None:
        file, arch = self.file, self.arch
        ids = file.input("input_ids", np.dtype(np.int64), ["batch_size", "sequence_length"])
        mask = file.input("attention_mask", np.dtype(np.int64), ["batch_size", "total_sequence_length"])
        logits = file.output("logits", self.dtype, ["batch_size", "sequence_length", arch.vocab_size])
        positions = [*self.lengths(mask), *self.rotary_tables()]
        head_source = EMBEDDING if arch.tied_embeddings else HEAD
        head = self.store_matrix("lm_head", {head_source: arch.vocab_size}, arch.hidden_size)

        residual = self.embedding(ids, head)
        update = None
        for index in range(arch.layers):
            layer = f"model.layers.{index}"
            x, residual = self.norm(f"{layer}.input_layernorm", residual, update)
            update = self.attention(index, x, positions)
            x, residual = self.norm(f"{layer}.post_attention_layernorm", residual, update)
            update = self.mlp(f"{layer}.mlp", x)
        x, _ = self.norm("model.norm", residual, update, keep_sum=False)
        self.matmul("lm_head", x, head, arch.vocab_size, arch.hidden_size, outputs=(logits,))

    def lengths(self, mask: str) -> tuple[str, str]:
        """Adds the nodes that compute GroupQueryAttention's `seqlens_k` and `total_sequence_length`."""
        node, int32 = self.file.node, onnx.TensorProto.INT32
        scope = "/model/seqlens_k"
        one = self.file.constant(scope, [1])
        last = node("Sub", scope, [node("ReduceSum", scope, [mask, one], keepdims=0), one])
        seqlens_k = node("Cast", scope, [last], to=int32)
        scope = "/model/total_sequence_length"
        width = node("Gather", scope, [node("Shape", scope, [mask]), self.file.constant(scope, 1)], axis=0)
        return seqlens_k, node("Cast", scope, [width], to=int32)

    def rotary_tables(self) -> tuple[str, str]:
        arch = self.arch
        cos, sin = rotary_tables(arch.max_positions, arch.head_size, arch.rope_theta, arch.rope_scaling)
        return self.store_floats("cos_cache", cos), self.store_floats("sin_cache", sin)

    def embedding(self, ids: str, head: list[str]) -> str:
        node, arch, scope = self.file.node, self.arch, "/model/embed_tokens"
        if arch.tied_embeddings and not self.int4:
            return node("Gather", scope, [node("Transpose", scope, head, perm=[1, 0]), ids])
        # With a padded last block the rows of the head would come out too wide.
        if arch.tied_embeddings and arch.hidden_size % BLOCK_SIZE == 0:
            codes, scales = head
            shape = self.file.constant(scope, [arch.vocab_size, arch.hidden_size // 2])
            return node(
                "GatherBlockQuantized",
                scope,
                [node("Reshape", scope, [codes, shape]), ids, scales],
                domain=MICROSOFT,
                bits=4,
                block_size=BLOCK_SIZE,
                gather_axis=0,
                quantize_axis=1,
            )
        return node(
            "Gather", scope, [self.store_parameter(EMBEDDING, arch.vocab_size, arch.hidden_size), ids]
        )

    def norm(self, module: str, residual: str, update: str | None, keep_sum: bool = True) -> tuple[str, str]:
        """Adds an RMSNorm of `residual + update`. Returns its output, and that sum."""
        node, scope, epsilon = self.file.node, _node_prefix(module), float(self.arch.norm_epsilon)
        gain = self.store_parameter(f"{module}.weight", self.arch.hidden_size)
        if update is None:
            inputs = [residual, gain]
            x = node("SimplifiedLayerNormalization", scope, inputs, epsilon=epsilon, axis=-1, stash_type=1)
            return x, residual
        x, total = f"{scope}/output_0", f"{scope}/output_3"
        inputs, outputs = [residual, update, gain], [x, "", "", total] if keep_sum else [x]
        node("SkipSimplifiedLayerNormalization", scope, inputs, outputs, domain=MICROSOFT, epsilon=epsilon)
        return x, total

    def attention(self, index: int, x: str, positions: list[str]) -> str:
        arch, module = self.arch, f"model.layers.{index}.self_attn"
        q_size, kv_size = arch.heads * arch.head_size, arch.kv_heads * arch.head_size
        parts = {f"{module}.q_proj": q_size, f"{module}.k_proj": kv_size, f"{module}.v_proj": kv_size}
        qkv = self.linear(f"{module}.qkv_proj", x, parts, arch.hidden_size, arch.qkv_bias)

        inputs, outputs = [qkv, "", ""], [f"{_node_prefix(module)}/output_0"]
        for kind in ("key", "value"):
            past = ("batch_size", arch.kv_heads, "past_sequence_length", arch.head_size)
            present = ("batch_size", arch.kv_heads, "total_sequence_length", arch.head_size)
            inputs.append(self.file.input(f"past_key_values.{index}.{kind}", self.dtype, past))
            outputs.append(self.file.output(f"present.{index}.{kind}", self.dtype, present))
        inputs += positions
        norm_attributes = {}
        if arch.qk_norm:  # inside the attention kernel, so that QKV stays one packed matmul
            inputs += [""] * (14 - len(inputs))
            inputs += [self.store_parameter(f"{module}.{side}_norm.weight", arch.head_size) for side in "qk"]
            norm_attributes["qk_norm_epsilon"] = float(arch.norm_epsilon)
        mixed = self.file.node(
            "GroupQueryAttention",
            _node_prefix(module),
            inputs,
            outputs,
            domain=MICROSOFT,
            num_heads=arch.heads,
            kv_num_heads=arch.kv_heads,
            scale=arch.head_size**-0.5,
            local_window_size=arch.window if index in arch.windowed_layers else -1,
            softcap=0.0,
            do_rotary=1,
            rotary_interleaved=0,
            **norm_attributes,
        )
        o_proj = f"{module}.o_proj"
        return self.linear(o_proj, mixed, {o_proj: arch.hidden_size}, q_size, arch.output_bias)

    def mlp(self, module: str, x: str) -> str:
        node, arch, scope = self.file.node, self.arch, _node_prefix(module)
        gate, up = (
            self.linear(name, x, {name: arch.mlp_size}, arch.hidden_size, arch.mlp_bias)
            for name in (f"{module}.gate_proj", f"{module}.up_proj")
        )
        activated = node("Mul", f"{scope}/act_fn", [gate, node("Sigmoid", f"{scope}/act_fn", [gate])])
        gated, down = node("Mul", scope, [activated, up]), f"{module}.down_proj"
        return self.linear(down, gated, {down: arch.hidden_size}, arch.mlp_size, arch.mlp_bias)

    def linear(self, module: str, x: str, parts: dict[str, int], columns: int, bias: bool) -> str:
        """Adds one matmul, and any bias, for the linear modules `parts` (name to width) side by side."""
        matrix = self.store_matrix(module, {f"{part}.weight": rows for part, rows in parts.items()}, columns)
        y = self.matmul(module, x, matrix, sum(parts.values()), columns)
        if not bias:
            return y
        biases = [cast(self.weights.dense(f"{part}.bias", (n,)), self.dtype) for part, n in parts.items()]
        return self.file.node(
            "Add", _node_prefix(module), [y, self.store_floats(f"{module}.bias", np.hstack(biases))]
        )

    def store_matrix(self, module: str, parts: dict[str, int], columns: int) -> list[str]:
        """Stores the matrices `parts` (name to height) as one weight operand of `matmul`."""
        name, store = f"{module}.MatMul.weight", self.file.weight
        shapes = [(part, (rows, columns)) for part, rows in parts.items()]
        if self.int4:
            codes, scales = zip(*(self.weights.quantized(*part, self.dtype) for part in shapes), strict=True)
            return [
                store(f"{name}_Q4", _concatenate(codes, axis=0)),
                store(f"{name}_scales", _concatenate(scales, axis=0)),
            ]
        pieces = tuple(transposed(self.weights.dense(*part), self.dtype) for part in shapes)
        return [store(name, _concatenate(pieces, axis=1))]

    def matmul(
        self, module: str, x: str, matrix: list[str], rows: int, columns: int, outputs: tuple[str, ...] = ()
    ) -> str:
        if not self.int4:
            return self.file.node("MatMul", _node_prefix(module), [x, *matrix], outputs)
        layout = {"K": columns, "N": rows, "bits": 4, "block_size": BLOCK_SIZE}
        return self.file.node(
            "MatMulNBits", _node_prefix(module), [x, *matrix], outputs, domain=MICROSOFT, **layout
        )

    def store_parameter(self, name: str, *shape: int) -> str:
        return self.store_floats(name, self.weights.dense(name, shape))

    def store_floats(self, name: str, array: Array) -> str:
        return self.file.weight(name, cast(array, self.dtype))


def _node_prefix(module: str) -> str:
    return "/" + module.replace(".", "/").replace("layers/", "layers.")


def _concatenate(pieces: tuple[Array, ...], axis: int) -> Array:
    return pieces[0] if len(pieces) == 1 else np.concatenate(pieces, axis)
