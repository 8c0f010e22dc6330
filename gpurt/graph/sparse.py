"""Replaces a model's sparse weights with dense ones, since onnx-ir has no sparse tensors."""

import math
from collections.abc import Sequence

import numpy as np
import onnx
import onnx_ir as ir

from gpurt import dtypes, errors
from gpurt.graph import limits, weights


def densify(main: onnx.GraphProto, nodes: Sequence[onnx.NodeProto]) -> None:
    """Converts sparse initializers and Constants to dense ones. `nodes` are all, at any depth."""
    attributes = [each for node in nodes for each in node.attribute]
    graphs = [main, *(each.g for each in attributes if each.HasField("g"))]
    constants = [
        each for each in attributes if each.name == "sparse_value" and each.HasField("sparse_tensor")
    ]
    total = 0
    initializers = [each for graph in graphs for each in graph.sparse_initializer]
    for sparse in (*initializers, *(each.sparse_tensor for each in constants)):
        what = f"the sparse weight {sparse.values.name!r}"
        limits.check(f"the rank of {what}", len(sparse.dims), limits.MAX_RANK)
        itemsize = onnx.helper.tensor_dtype_to_np_dtype(sparse.values.data_type).itemsize
        total += abs(math.prod(sparse.dims)) * itemsize
        limits.check(f"with {what}, the number of densified bytes", total, limits.MAX_DENSIFIED_BYTES)
    for graph in graphs:
        graph.initializer.extend(map(_to_dense, graph.sparse_initializer))
        graph.ClearField("sparse_initializer")
    for attribute in constants:
        attribute.CopyFrom(onnx.helper.make_attribute("value", _to_dense(attribute.sparse_tensor)))


def _to_dense(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    values, indices = (
        weights.to_array(ir.serde.deserialize_tensor(each)) for each in (sparse.values, sparse.indices)
    )
    dense = np.full(tuple(sparse.dims), "" if values.dtype == dtypes.STRING else 0, values.dtype)
    # An index is a position in C order, or a row of coordinates.
    target, rows = (dense, indices) if indices.ndim == 2 else (dense.reshape(-1), indices.reshape(-1, 1))
    is_well_formed = rows.dtype in dtypes.INTEGERS and rows.shape == (*values.shape, target.ndim)
    if not (is_well_formed and np.all((rows >= 0) & (rows < target.shape))):
        raise errors.InvalidGraph(f"the indices of the sparse weight {sparse.values.name!r} do not fit it")
    target[tuple(rows.T)] = values
    return onnx.numpy_helper.from_array(dense, sparse.values.name)
