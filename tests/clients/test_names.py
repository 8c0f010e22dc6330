"""Every public name of onnxruntime is in gpurt, or in the manual's table of those that are absent."""

import enum
import inspect
import re
from pathlib import Path

import gpurt
from tests.support import import_onnxruntime

PAGE = Path(__file__).parents[2] / "docs/reference/onnxruntime.md"
# onnxruntime imports these only when asked, and other tests ask.
SUBPACKAGES = {"backend", "datasets", "quantization", "tools", "transformers"}


def public(thing):
    return {name for name in dir(thing) if not name.startswith("_")}


def members(kind):
    if kind is gpurt.OrtEpDevice:
        return public(gpurt.get_ep_devices()[0])
    if issubclass(kind, enum.Enum):
        return {*kind.__members__, *public(kind), "name", "value"}
    return public(kind) | set(getattr(kind, "__dataclass_fields__", ()))


def test_the_table_of_absent_names_is_exact():
    onnxruntime = import_onnxruntime()
    names = public(onnxruntime) - SUBPACKAGES
    absent = names - public(gpurt)
    for name in names - absent:
        if inspect.isclass(theirs := getattr(onnxruntime, name)):
            absent |= {f"{name}.{member}" for member in public(theirs) - members(getattr(gpurt, name))}
    table = PAGE.read_text().partition("\n## Absent\n")[2]
    first_cells = re.findall(r"^\|([^|]*)\|", table, re.MULTILINE)
    assert absent == set(re.findall(r"`([\w.]+)`", "".join(first_cells)))


def test_enumerations_have_the_same_values():
    onnxruntime = import_onnxruntime()
    for name in public(onnxruntime) & public(gpurt):
        for member, value in getattr(getattr(onnxruntime, name), "__members__", {}).items():
            assert getattr(gpurt, name)[member].value == value.value, (name, member)


def test_every_exception_class_is_there():
    state = import_onnxruntime().capi.onnxruntime_pybind11_state
    classes = (kind for kind in vars(state).values() if inspect.isclass(kind))
    names = {kind.__name__ for kind in classes if issubclass(kind, Exception)}
    assert "InvalidArgument" in names and names <= public(gpurt.capi.onnxruntime_pybind11_state)
