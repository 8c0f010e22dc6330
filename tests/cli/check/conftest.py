import json

import pytest

from gpurt import prims


@pytest.fixture
def check(gpurt_says):
    def run(words="m.onnx", status=0):
        return json.loads(gpurt_says(f"check {words} --provider cpu --json", status)[0])

    return run


@pytest.fixture
def skew(monkeypatch):
    """Scales the results of one elementwise primitive."""

    def plant(victim, factor):
        def faulty(op, *operands):
            result = elementwise(op, *operands)
            return result * factor if op == victim else result

        elementwise = prims.elementwise
        monkeypatch.setattr(prims, "elementwise", faulty)

    return plant
