"""Rules that every kernel keeps, because any may start before the one ahead of it ends.

The emulator finds the races of the launches that tests make. These hold for all the others too.
"""

import re

from gpurt.backends.cuda.kernel import included_texts, kernels_folder

FILES = {
    path.relative_to(kernels_folder()).as_posix(): path.read_text("utf-8")
    for path in kernels_folder().rglob("*.cu*")
}


def test_every_kernel_waits():
    def waits(text):
        texts = included_texts(text)
        return sum(each.count("await_previous_kernel();") for each in texts.values())

    kernels = {name: text.count("__global__") for name, text in FILES.items()}
    assert sum(kernels.values()) > 30
    assert not [name for name, count in kernels.items() if waits(FILES[name]) < count]


def test_only_the_parameter_block_is_loaded_as_read_only():
    """The assembler may move such a load above the wait."""
    pattern = re.compile(r"__restrict__|__ldg\(\w*|\.nc\b")
    found = [(name, each) for name, text in FILES.items() for each in pattern.findall(text)]
    assert found == [("common.cuh", "__ldg(slot"), ("common.cuh", ".nc")]  # the two ways to read a `Size`
