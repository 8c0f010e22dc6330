"""Packages in the first format, which every later release must open. They are never written again.

Each model adds 5. The payload holds no kernels, as if another build of gpurt had made it.
"""

from pathlib import Path

import pytest

import gpurt
from tests.support.packages import addend_of, load

FIXTURES = Path(__file__).parent / "fixtures"


@pytest.mark.parametrize(("name", "component"), [("built-1.0", "model"), ("authored-1.0", "m")])
def test_the_cpu_variant(runtime, name, component):
    assert gpurt.verify_package(FIXTURES / name)
    assert load(FIXTURES / name, runtime, component=component) == 5


@pytest.mark.emulated
def test_the_compiled_variant_and_its_files():
    context = gpurt.ModelPackageContext(FIXTURES / "built-1.0")
    selected = context.select_component("model")
    assert selected.get_selected_variant_name() == "cuda-sm_90"
    with pytest.warns(UserWarning, match="build"):
        assert addend_of(selected.create_session()) == 5
    files = context.resolve_string_ref(selected.get_executor_info("gpurt")["files"], verify=True)
    assert Path(files, "notes.txt").read_text() == "travels with the model\n"
