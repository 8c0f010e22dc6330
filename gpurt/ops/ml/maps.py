"""Operators on maps. A map is a 0-d tensor that holds a dict, and a sequence of maps is a vector of them."""

import numpy as np

from gpurt import dims, dtypes, errors
from gpurt import prims as p
from gpurt.dtypes import FLOAT32, INT64, STRING, NDArray
from gpurt.ops.casts import cast
from gpurt.ops.ml.arguments import Ints, Strings, ml_operator, one_list
from gpurt.prims import Tensor
from gpurt.prims.numpy_only import OnnxMap, data_dependent_step, numpy_step

_CASTS = {"TO_FLOAT": FLOAT32, "TO_INT64": INT64, "TO_STRING": STRING}


def _unwrap_map(array: NDArray) -> OnnxMap:
    if array.ndim or not isinstance(mapping := array.item(), OnnxMap):
        raise errors.InvalidArgument("the input must be a map")
    return mapping


@ml_operator("DictVectorizer")
def dict_vectorizer(x: Tensor, *, int64_vocabulary: Ints = (), string_vocabulary: Strings = ()) -> Tensor:
    keys = one_list("the vocabulary", int64_vocabulary, string_vocabulary).tolist()

    def vectorize(array: NDArray) -> list[NDArray]:
        mapping = _unwrap_map(array)
        blank = "" if mapping.value_type == STRING else 0
        return [np.array([[mapping.get(key, blank) for key in keys]], mapping.value_type)]

    return data_dependent_step(vectorize, x)[0]


@ml_operator("CastMap")
def cast_map(x: Tensor, *, cast_to: str = "TO_FLOAT", map_form: str = "DENSE", max_map: int = 1) -> Tensor:
    p.expect(cast_to in _CASTS, f"cast_to is not one of {', '.join(_CASTS)}")
    p.expect(map_form in ("DENSE", "SPARSE"), f"map_form must be DENSE or SPARSE, not {map_form!r}")
    p.expect(map_form == "DENSE" or max_map > 0, f"max_map must be positive, not {max_map}")
    dtype = _CASTS[cast_to]

    def in_key_order(array: NDArray) -> list[NDArray]:
        mapping = _unwrap_map(array)
        keys = sorted(mapping)
        return [np.array(keys, INT64), np.array([mapping[key] for key in keys], mapping.value_type)]

    def scatter_into_row(keys: NDArray, values: NDArray) -> NDArray:
        p.expect(((keys >= 0) & (keys < max_map)).all(), f"a key is not from 0 to {max_map - 1}")
        row = np.full(max_map, "0.f" if dtype == STRING else 0, dtype)  # onnxruntime's filler
        row[keys] = values
        return row

    keys, values = data_dependent_step(in_key_order, x)
    values = cast(values, to=dtypes.to_onnx(dtype))
    row = values if map_form == "DENSE" else numpy_step(scatter_into_row, [keys, values], (dtype, (max_map,)))
    return p.unsqueeze(row, 0)


@ml_operator("ZipMap")
def zip_map(x: Tensor, *, classlabels_int64s: Ints = (), classlabels_strings: Strings = ()) -> Tensor:
    labels = one_list("the labels", classlabels_int64s, classlabels_strings).tolist()
    p.expect_type("the input", x, FLOAT32)
    p.expect(
        x.rank in (1, 2) and x.shape[-1] == len(labels),
        f"an input of shape {dims.show(x.shape)} does not fit {len(labels)} labels",
    )

    def label_rows(rows: NDArray) -> NDArray:
        return np.fromiter((dict(zip(labels, row, strict=True)) for row in rows.tolist()), object, len(rows))

    x = x if x.rank == 2 else p.unsqueeze(x, 0)
    return numpy_step(label_rows, [x], (STRING, x.shape[:1]))
