"""Runs each page's Python and its commands in order, in one folder, as a reader would."""

import os
import re
import shlex
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from tests.docs import stage

ROOT = Path(__file__).parents[2]
PAGES = {"README": ROOT / "README.md"} | {
    f"{path.parent.name}/{path.stem}": path for path in sorted(ROOT.glob("docs/*/*.md"))
}
del PAGES["guides/serve"]  # its commands never end; tests/serve/test_guide.py runs its Python
# Their Python is quoted from the source.
QUOTING = ("internals/emulator", "internals/extending", "internals/rewrites")
# These start Ray or fetch a real model, which is too slow for the emulator.
ON_THE_CPU = (
    "README",
    "guides/batch-jobs",
    "guides/generate-text",
    "guides/hugging-face",
    "guides/quantize",
    "reference/generation",
)
# It takes a model from the builder, as tests/llm/test_families.py does at tiny sizes.
NOT_RUN = "gpurt generate lfm2"
SMALLER = {"replace(LLAMA_3_1_8B, layers=4)": "replace(LLAMA_3_1_8B, layers=1, vocab_size=64, mlp_size=64)"}
# How each program that a page names is started in this environment. test_examples.py runs docs/examples/.
PROGRAMS = {"gpurt": "-m gpurt", "hf": "-m huggingface_hub.cli.hf", "python -c": "-c"}


def blocks(name):
    return re.findall(r"^```(python|sh)\n(.*?)^```", PAGES[name].read_text("utf-8"), re.MULTILINE | re.DOTALL)


def script_for(name):
    statements = []
    for language, text in blocks(name):
        if language == "python":
            statements += [] if name in QUOTING else [text]
            continue
        for program, arguments in re.findall(rf"(?:^|&& )({'|'.join(PROGRAMS)})( .*)", text, re.MULTILINE):
            if not (program + arguments).startswith(NOT_RUN):
                line = f"{shlex.quote(sys.executable)} {PROGRAMS[program]}{arguments}"
                statements.append(
                    f"subprocess.run(['bash', '-eo', 'pipefail', '-c', {line!r}], check=True)\n"
                )
    script = "".join(statements)
    for large, small in SMALLER.items():
        script = script.replace(large, small)
    return script


def marks_for(name):
    return [pytest.mark.models if name in ON_THE_CPU else pytest.mark.sweep, pytest.mark.sample]


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=marks_for(name)) for name in PAGES if script_for(name)]
)
def test_the_samples_run(tmp_path, name):
    stage.lay_out(tmp_path, has_cache=name in ("reference/api", "reference/generation"))
    script = script_for(name)
    if name == "guides/write-a-provider":
        (tmp_path / "neg_plugin.py").write_text(blocks(name)[1][1])
    if name == "guides/batch-jobs":
        script = f"{stage.ROWS}with private_ray():\n{textwrap.indent(script + stage.COUNT_ROWS, '    ')}"
    (tmp_path / "page.py").write_text(f"import subprocess\n{stage.PRELUDE}{script}", "utf-8")
    launcher = [] if name in ON_THE_CPU else ["-m", "tests.emulator", "--gpus", "2"]
    # With no address, Ray would join the cluster of a test that runs beside this one.
    environment = os.environ | {"PYTHONPATH": str(ROOT), "RAY_ADDRESS": "local"}
    process = subprocess.run(
        [sys.executable, *launcher, "page.py"], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stdout + process.stderr


@pytest.mark.parametrize("name", [name for name in PAGES if name.startswith("guides/")])
def test_a_guide_opens_with_a_command(name):
    assert re.match(r"# .*\n\n```sh\n", PAGES[name].read_text("utf-8"))


@pytest.mark.parametrize("name", QUOTING)
def test_quoted_python_is_in_the_source(name):
    paths = (path for folder in ("gpurt", "tests/emulator") for path in (ROOT / folder).rglob("*.py"))
    lines = {line.strip() for path in paths for line in path.read_text("utf-8").splitlines()}
    quoted = [
        line.strip() for language, text in blocks(name) if language == "python" for line in text.splitlines()
    ]
    assert quoted and set(quoted) <= lines
