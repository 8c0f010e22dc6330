"""An environment for each client, since their requirements conflict with each other's and with the tests'."""

import hashlib
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

from tests.support import zoo

_HUGGING_FACE = ["optimum-onnx[onnxruntime]==0.1.0", "sentence-transformers==5.7.*", "torch==2.13.0"]
REQUIREMENTS = {
    "piper": ["piper-tts==1.8.*"],
    "fastembed": ["fastembed==0.10.*"],
    "rapidocr": ["rapidocr==3.10.0"],
    "silero_vad": ["silero-vad==6.3.*", "torch==2.13.0"],
    "optimum": _HUGGING_FACE,
    "sentence_transformers": _HUGGING_FACE,
}


def python_for(client):
    """It lies over the tests' environment, and holds only what that lacks or has in another version."""
    requirements = REQUIREMENTS[client]

    def install(folder):
        python = _create(folder, [sysconfig.get_path("purelib")])
        options = ["--quiet", "--no-compile", "--no-warn-conflicts"]
        subprocess.run([python, "-m", "pip", "install", *options, *requirements], check=True)
        # CUDA's libraries are looked for in site-packages itself, and not along the path.
        (site,) = folder.glob("lib/python*/site-packages")
        if not (site / "nvidia").exists():
            (site / "nvidia").symlink_to(Path(sysconfig.get_path("purelib"), "nvidia"))

    key = hashlib.sha256(repr((sys.prefix, requirements)).encode()).hexdigest()[:12]
    return zoo.built_once(f"client-{key}", install) / "bin/python"


def without_onnxruntime(python, folder):
    """A Python in `folder` that has links to all the packages of `python` but that one."""
    own = Path(python).parent.parent.glob("lib/python*/site-packages")
    layers = []
    for index, source in enumerate(dict.fromkeys([*own, Path(sysconfig.get_path("purelib"))])):
        layers.append(folder / f"layer{index}")
        layers[-1].mkdir(parents=True)
        for entry in source.iterdir():
            if not entry.name.startswith("onnxruntime"):
                (layers[-1] / entry.name).symlink_to(entry)
    return _create(folder, layers)


def _create(folder, layers):
    venv.create(folder, symlinks=True)
    (site,) = folder.glob("lib/python*/site-packages")
    (site / "tests.pth").write_text("\n".join(map(str, layers)))
    return folder / "bin/python"
