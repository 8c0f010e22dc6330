"""Operators that look categories up."""

from typing import Any

import numpy as np

from gpurt import dtypes, errors
from gpurt import prims as p
from gpurt.dtypes import FLOAT32, INT64, STRING, NDArray
from gpurt.ops.ml.arguments import Floats, Ints, Strings, ml_operator, one_list
from gpurt.prims import Tensor
from gpurt.prims.numpy_only import map_python


def _dict_key(value: Any) -> Any:
    """Returns the value as a dict key under which all NaNs are equal."""
    return value if value == value else None


def _indices_in(x: Tensor, keys: NDArray) -> Tensor:
    """Returns the last index of each element of `x` in `keys`, or `len(keys)` if it is missing."""
    p.expect_type("the input", x, keys.dtype)
    indices = {_dict_key(key): index for index, key in enumerate(keys.tolist())}
    return map_python(lambda value: indices.get(_dict_key(value), len(keys)), INT64, x)


def _map_keys_to_values(x: Tensor, keys: NDArray, values: NDArray, default: Any) -> Tensor:
    p.expect(len(keys) == len(values), f"there are {len(keys)} keys for {len(values)} values")
    return p.gather(p.literal([*values, default], values.dtype), _indices_in(x, keys))


@ml_operator("CategoryMapper")
def category_mapper(
    x: Tensor,
    *,
    cats_int64s: Ints,
    cats_strings: Strings,
    default_int64: int = -1,
    default_string: str = "_Unused",
) -> Tensor:
    numbers, names = np.array(cats_int64s, INT64), np.array(cats_strings, STRING)
    if x.dtype == STRING:
        return _map_keys_to_values(x, names, numbers, default_int64)
    return _map_keys_to_values(x, numbers, names, default_string)


@ml_operator("LabelEncoder")
def label_encoder_by_position(
    x: Tensor, *, classes_strings: Strings, default_int64: int = -1, default_string: str = "_Unused"
) -> Tensor:
    return category_mapper(
        x,
        cats_int64s=range(len(classes_strings)),
        cats_strings=classes_strings,
        default_int64=default_int64,
        default_string=default_string,
    )


@ml_operator("LabelEncoder", since=2)
def label_encoder(
    x: Tensor,
    *,
    default_float: float = -0.0,
    default_int64: int = -1,
    default_string: str = "_Unused",
    default_tensor: np.ndarray[Any, Any] | None = None,
    keys_floats: Floats = (),
    keys_int64s: Ints = (),
    keys_strings: Strings = (),
    keys_tensor: np.ndarray[Any, Any] | None = None,
    values_floats: Floats = (),
    values_int64s: Ints = (),
    values_strings: Strings = (),
    values_tensor: np.ndarray[Any, Any] | None = None,
) -> Tensor:
    keys = one_list("the keys", keys_floats, keys_int64s, keys_strings, keys_tensor)
    values = one_list("the values", values_floats, values_int64s, values_strings, values_tensor)
    if default_tensor is not None:
        p.expect(
            default_tensor.size == 1 and default_tensor.dtype == values.dtype,
            "default_tensor must be one element of the values' type",
        )
        return _map_keys_to_values(x, keys, values, default_tensor.item())
    default = {"O": default_string, "f": default_float}.get(values.dtype.kind, default_int64)
    return _map_keys_to_values(x, keys, values, default)


@ml_operator("OneHotEncoder")
def one_hot_encoder(
    x: Tensor, *, cats_int64s: Ints = (), cats_strings: Strings = (), zeros: int = 1
) -> Tensor:
    categories = one_list("the categories", cats_int64s, cats_strings)
    x = p.cast(x, INT64) if x.dtype in dtypes.NUMBERS else x
    indices = _indices_in(x, categories)

    def check_known(index: int, value: Any) -> int:
        if index == len(categories):
            raise errors.InvalidArgument(f"{value!r} is not one of the categories")
        return index

    indices = indices if zeros else map_python(check_known, INT64, indices, x)
    return p.cast(p.equal(p.unsqueeze(indices, -1), p.iota(len(categories))), FLOAT32)
