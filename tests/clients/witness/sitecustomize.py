"""Notes each runtime that a process loads, as a file in the working directory."""

import os
import sys

# Modules that only the runtime itself imports.
MARKS = {"gpurt.runtime": "gpurt", "onnxruntime.capi._ld_preload": "onnxruntime"}
FOLDER = os.getcwd()


class Witness:
    def find_spec(self, name, path=None, target=None):
        if name in MARKS:
            open(os.path.join(FOLDER, f"{os.getpid()}.{MARKS[name]}"), "w").close()


sys.meta_path.insert(0, Witness())
