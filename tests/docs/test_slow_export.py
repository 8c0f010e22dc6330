"""The troubleshooting guide's slow export: its commands run, and print the lines that it quotes."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
EXPORT = """
import torch, transformers
name = "sentence-transformers/all-MiniLM-L6-v2"
model = transformers.AutoModel.from_pretrained(name, attn_implementation="eager", output_attentions=True)
names = {"input_names": ["input_ids"], "output_names": ["last_hidden_state", "pooler_output"]}
torch.onnx.export(model.eval(), (torch.ones((8, 256), dtype=torch.int64),), "minilm.onnx", **names)
"""


@pytest.mark.models
@pytest.mark.oracles
def test_the_slow_export_prints_what_the_guide_quotes(tmp_path):
    environment = os.environ | {"PYTHONPATH": str(ROOT), "PYTHON": sys.executable, "PYTHONUTF8": "1"}
    subprocess.run([sys.executable, "-c", EXPORT], cwd=tmp_path, check=True)
    page = (ROOT / "docs/guides/troubleshooting.md").read_text("utf-8")
    section = page.partition("## A slow export")[2].partition("\n## ")[0]
    commands = re.findall(r"^\$ (.*)\n((?:(?!\$ |```).*\n)*)", section, re.MULTILINE)
    assert len(commands) == 3
    for command, quoted in commands:
        line = re.sub("^python", '"$PYTHON"', re.sub("^gpurt", "python -m gpurt", command))
        printed = subprocess.check_output(line, shell=True, cwd=tmp_path, env=environment, encoding="utf-8")
        assert set(quoted.splitlines()) - {"..."} <= set(printed.splitlines()), printed
