"""The troubleshooting guide's inaccurate models: its steps run, and print what it quotes.

They fetch real models, so their blocks are `py` and `console`, which test_samples.py leaves alone.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
NUMBER = r"(-?\d+\.\d+(?:e[-+]\d+)?)"


def is_quoted_from(quoted, line):
    """A quoted line may end in dots, and a measured number may differ by a tenth."""
    ours, theirs = (re.split(NUMBER, " ".join(text.split())) for text in (quoted, line))
    if quoted.endswith("..."):
        return line.startswith(quoted.removesuffix("..."))
    numbers = [[float(each) for each in parts[1::2]] for parts in (ours, theirs)]
    return ours[::2] == theirs[::2] and numbers[0] == pytest.approx(numbers[1], rel=0.1)


@pytest.mark.models
@pytest.mark.oracles
@pytest.mark.parametrize(
    ("title", "statuses"),
    [("A float16 overflow", [0, 1, 1, 0, 0]), ("A layer that quantizes badly", [1, 1, 1, 0])],
)
def test_the_steps_print_what_the_guide_quotes(tmp_path, monkeypatch, title, statuses):
    monkeypatch.chdir(tmp_path)
    environment = os.environ | {"PYTHONPATH": str(ROOT), "PYTHON": sys.executable}
    page = (ROOT / "docs/guides/troubleshooting.md").read_text("utf-8")
    section = page.partition(f"## {title}")[2].partition("\n## ")[0]
    variables, seen = {}, []
    for language, text in re.findall(r"^```(\w+)\n(.*?)^```", section, re.MULTILINE | re.DOTALL):
        if language == "py":
            exec(text, variables)
        for command, quoted in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", text, re.MULTILINE):
            line = f'"$PYTHON" -m {"tests.emulator -m " * ("--provider cuda" in command)}{command}'
            done = subprocess.run(line, shell=True, env=environment, stdout=subprocess.PIPE, text=True)
            seen.append(done.returncode)
            for each in quoted.splitlines():
                assert any(is_quoted_from(each, x) for x in done.stdout.splitlines()), (
                    f"{each}\n{done.stdout}"
                )
    assert seen == statuses
