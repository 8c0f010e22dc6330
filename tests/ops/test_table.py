"""docs/reference/operators.md says what runs. `python -m tests.ops.table` brings it up to date."""

import re

import numpy as np
import pytest

from tests import support
from tests.ops.table import MARKER, PAGE, page, probing
from tests.support import CPU, CUDA

WRITTEN = PAGE.read_text().partition(MARKER)[2]


def test_every_operator_is_listed_once():
    cells = re.findall(r"^\| (?!Operators )(.*?) \|", WRITTEN, re.MULTILINE)
    listed = [label.partition("-")[0] for cell in cells for label in cell.split(", ")]
    assert sorted(listed) == sorted(name for _, name in probing.operators())


@pytest.mark.sweep
@pytest.mark.sample
def test_the_types_are_those_that_run():
    assert page.tables() == WRITTEN


@pytest.mark.sweep
@pytest.mark.parametrize(("domain", "name"), probing.operators())
def test_each_listed_type_compiles_and_runs_on_cuda(domain, name):
    """The table stops at the plan. This goes on to the kernels; other tests judge their values."""

    def form(value):
        return (
            list(map(form, value)) if isinstance(value, list) else (np.asarray(value).dtype, np.shape(value))
        )

    for model, feeds in probing.working_nodes(domain, name).values():
        if probing.has_cuda_kernels(model, feeds):
            assert form(support.run(model, feeds, CUDA)) == form(support.run(model, feeds, CPU))
