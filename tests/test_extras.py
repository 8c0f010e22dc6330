"""Without an extra, whatever needs it says how to install it."""

import re
import subprocess
import sys

import pytest


@pytest.mark.parametrize(("extra", "absent"), [("llm", "huggingface_hub"), ("ray", "pyarrow")])
def test_an_import_names_the_extra(extra, absent):
    script = f"import sys; sys.modules[{absent!r}] = None; import gpurt.{extra}"
    said = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert re.search(rf'{absent}.*pip install "\.\[{extra}\]"', said.splitlines()[-1])


def test_a_job_without_ray_names_the_extra(monkeypatch):
    from gpurt.ray.cluster import connected

    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ModuleNotFoundError, match=r'pip install "\.\[ray\]"'), connected(None):
        pass
