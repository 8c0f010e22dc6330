"""Seeded ways to spoil a model or its feeds."""

import random
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import onnx
from onnx import AttributeProto, helper, numpy_helper

INTEGERS = [0, 1, -1, 2, -2, 3, 5, 17, -17, 2**16, 2**31 - 1, 2**31, -(2**31), 2**40, 2**63 - 1, -(2**63)]
FLOATS = [0.0, -1.0, 0.3, 1e-30, 1e9, -1e9, 3e38, np.inf, -np.inf, np.nan]
TYPES = [
    *map(np.dtype, ["?", "i1", "u1", "i2", "i4", "i8", "u8", "f2", "f4", "f8", "c8", "O"]),
    *map(np.dtype, [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.int4]),
]


@dataclass
class Trial:
    label: str
    model: bytes
    feeds: dict
    is_damaged: bool  # so no node can be blamed


class Mutator:
    def __init__(self, model, feeds, seed):
        self.rng = random.Random(seed)
        self.model, self.feeds = onnx.ModelProto(), dict(feeds)
        self.model.CopyFrom(model)
        self.graph = self.model.graph
        self.node = self.rng.choice(
            [node for node in _all_nodes(self.graph) if node.op_type != "Constant"] or self.graph.node
        )

    def attribute(self):
        """Sets one that the node has or could have."""
        rng, node = self.rng, self.node
        kinds = {each.name: each.type for each in node.attribute}
        opset = next((each.version for each in self.model.opset_import if each.domain == node.domain), 0)
        if opset < 2**31 and onnx.defs.has(node.op_type, opset, node.domain):
            declared = onnx.defs.get_schema(node.op_type, opset, node.domain).attributes
            kinds |= {name: int(each.type) for name, each in declared.items()}
        if not kinds:
            return None
        name = rng.choice(sorted(kinds))
        old = next((each for each in node.attribute if each.name == name), None)
        if old is not None:
            node.attribute.remove(old)
        kind = kinds[name] if rng.random() < 0.95 else rng.choice([AttributeProto.INT, AttributeProto.FLOATS])
        match kind:
            case AttributeProto.INT:
                value = rng.choice(INTEGERS)
            case AttributeProto.FLOAT:
                value = rng.choice(FLOATS)
            case AttributeProto.STRING:
                value = rng.choice(["", "none", "SAME_LOWER", "VALID", "cubic", "...,->", "(a*)*\\", "max"])
            case AttributeProto.INTS:
                value = self._changed(old.ints if old else [1, 1], INTEGERS)
            case AttributeProto.FLOATS:
                value = self._changed(old.floats if old else [1.0], FLOATS)
            case AttributeProto.STRINGS:
                value = self._changed(old.strings if old else [], [b"", b"Affine", b"LEAF"])
            case AttributeProto.TENSOR if old is not None and old.HasField("t"):
                change = rng.choice([self._with_values, self._with_shape, self._with_type])
                value = numpy_helper.from_array(change(numpy_helper.to_array(old.t)))
            case _:
                return f"no {name}"
        if rng.random() < 0.05:
            return f"no {name}"
        node.attribute.append(helper.make_attribute(name, value, attr_type=kind))
        return f"{name}={str(value)[:60]!r}"

    def values(self):
        """Integers come first, since those are the indices, sizes and lengths."""
        return self._change_feed(self._with_values, lambda x: x.dtype.kind in "iu" or self.rng.random() < 0.3)

    def shape(self):
        return self._change_feed(self._with_shape)

    def all_shapes(self):
        """One size changes wherever it occurs, so that the inputs still agree."""
        arrays = self._arrays()
        if sizes := sorted({size for array in arrays.values() for size in array.shape}):
            old, new = self.rng.choice(sizes), self.rng.choice([0, 0, 1, 7])
            for name, array in arrays.items():
                self.feeds[name] = _resized(array, [new if size == old else size for size in array.shape])
            return f"every size {old} is {new}"

    def type(self):
        return self._change_feed(self._with_type)

    def all_types(self):
        if arrays := self._arrays():
            old, new = self.rng.choice(list(arrays.values())).dtype, self.rng.choice(TYPES)
            self.feeds |= {name: _cast(array, new) for name, array in arrays.items() if array.dtype == old}
            return f"every {old} is {new}"

    def edges(self):
        rng, node = self.rng, self.node
        side, names = rng.choice([("input", node.input), ("input", node.input), ("output", node.output)])
        index = rng.randrange(len(names) + 1)
        match rng.randrange(4):
            case 0:
                del names[index:]
            case 1:
                names[index : index + 1] = [""]
            case _ if side == "output":
                names.append("further")
            case _:
                names[index : index + 1] = [rng.choice([*self.feeds, *self.feeds, *node.output, "nothing"])]
        given = {name for each in self.graph.node for name in each.output}
        if "further" in given:
            self.graph.output.add(name="further")
        for output in [each for each in self.graph.output if each.name not in given]:
            self.graph.output.remove(output)
        return f"{side}s {list(names)}"

    def opset(self):
        opset = self.rng.choice(self.model.opset_import)
        opset.version = self.rng.choice([*range(1, 30), 0, -1, 99, 2**31, 2**40])
        return f"opset {opset.version}"

    def finished(self):
        """The model declares its feeds as they now are, in more or less detail, and some become weights."""
        rng, graph = self.rng, self.graph
        detail, share_of_weights = rng.choice([2, 2, 2, 1, 0]), rng.choice([0, 0, 0.6, 1])
        for info in list(graph.input):
            array = self.feeds.get(info.name)
            if not isinstance(array, np.ndarray) or not info.type.HasField("tensor_type"):
                continue
            if rng.random() < share_of_weights:
                graph.initializer.append(numpy_helper.from_array(self.feeds.pop(info.name), info.name))
                graph.input.remove(info)
            else:
                shape = [None, [None] * array.ndim, array.shape][detail]
                code = helper.np_dtype_to_tensor_dtype(array.dtype)
                info.type.CopyFrom(helper.make_tensor_type_proto(code, shape))
        for info in graph.output:
            info.ClearField("type")
        return self.model.SerializeToString()

    def _arrays(self):
        return {name: array for name, array in self.feeds.items() if isinstance(array, np.ndarray)}

    def _change_feed(self, change, is_wanted=lambda array: True):
        if names := [name for name, array in self._arrays().items() if is_wanted(array)]:
            name = self.rng.choice(names)
            self.feeds[name] = array = change(self.feeds[name])
            return f"{name}={array.dtype}{list(array.shape)} {array.ravel()[:8].tolist()}"

    def _changed(self, old, choices):
        rng, items = self.rng, list(old)
        match rng.randrange(6):
            case 0:
                return items[: rng.randrange(len(items) + 1)]
            case 1:
                return items + (items or choices[:2])[: rng.choice([1, 2, 9])]
            case 2:
                return [rng.choice(choices)] * len(items)
        index = rng.randrange(len(items) or 1)
        return [*items[:index], rng.choice(choices), *items[index + 1 :]]

    def _with_values(self, array):
        choices = np.array(INTEGERS if array.dtype.kind in "iub" else FLOATS)
        array, value = array.copy(), _cast(choices, array.dtype)[self.rng.randrange(len(choices))]
        if array.size:
            array.reshape(-1)[self.rng.randrange(array.size) if self.rng.random() < 0.7 else ...] = value
        return array

    def _with_shape(self, array):
        return _resized(array, self._changed(array.shape, [0, 0, 1, 1, 2, 3, 5])[:7])

    def _with_type(self, array):
        return _cast(array, self.rng.choice(TYPES))


WEIGHTS = {
    "attribute": 8,
    "values": 5,
    "shape": 6,
    "all_shapes": 2,
    "type": 2,
    "all_types": 2,
    "edges": 2,
    "opset": 1,
}


def mutated(name, model, feeds, seed):
    mutator = Mutator(model, feeds, f"{name} {seed}")
    rng, changes = mutator.rng, []
    if rng.random() < 0.05:
        data = bytearray(mutator.finished())
        for _ in range(rng.randrange(1, 4)):
            index = rng.randrange(len(data))
            data[index] = rng.choice([rng.randrange(256), data[index] ^ 1 << rng.randrange(8)])
        return Trial(f"{name} {seed}: damaged bytes", bytes(data), mutator.feeds, True)
    wanted = rng.choice([1, 1, 1, 2])
    for kind in rng.choices(list(WEIGHTS), list(WEIGHTS.values()), k=8):
        if len(changes) < wanted and (change := getattr(mutator, kind)()):
            changes.append(change)
    return Trial(f"{name} {seed}: {'; '.join(changes)}", mutator.finished(), mutator.feeds, False)


def with_other_values(name, model, feeds, seed):
    """The model stays as it is, and so do its kernels."""
    mutator = Mutator(model, feeds, f"{name} {seed}")
    return Trial(f"{name} {seed}: {mutator.values()}", model.SerializeToString(), mutator.feeds, False)


def _all_nodes(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from _all_nodes(attribute.g)


def _resized(array, shape):
    shape = shape if np.prod(shape) < 2**20 else [min(size, 4) for size in shape]
    return np.resize(array if array.size else _cast(np.ones(1), array.dtype), shape)


def _cast(array, dtype):
    if dtype.hasobject:
        return array.astype(np.float32 if array.dtype.kind == "V" else array.dtype).astype(str).astype(object)
    numbers = np.ones(array.shape) if array.dtype.hasobject else array.real
    with np.errstate(all="ignore"):
        return (numbers if numbers.dtype.kind in "iu" else numbers.astype(np.float64)).astype(dtype)
