"""The table of forms and the tests of forms stay in step, and nothing outside the table runs."""

import collections

import pytest

from .. import expect_fault
from ..core import abi
from ..ptx import parser
from ..ptx.assembler import assemble
from ..ptx.cubin import Cubin
from . import (
    test_command,
    test_dependent_launch,
    test_lanewise_forms,
    test_math_library,
    test_matrix_forms,
    test_mbarrier_forms,
    test_memory_forms,
    test_pipelines,
    test_tensor_maps,
    test_warp_forms,
    test_wgmma_forms,
)
from .support import compile_cubin, expand, kernel, load

pytestmark = pytest.mark.emulated


def handlers_used(source: str, arch: str | None = None) -> set[int]:
    module = parser.parse(Cubin(compile_cubin(expand(source), arch)).ptx)
    kernels = [function for function in module.functions.values() if function.is_kernel]
    programs = [assemble(module, function, collections.defaultdict(int)) for function in kernels]
    return {fields[0] for program in programs for fields in abi.INSTRUCTION.iter_unpack(program.code)}


def test_every_form_has_a_test():
    modules = (test_dependent_launch, test_matrix_forms, test_memory_forms, test_warp_forms)
    sources = [test_lanewise_forms.SOURCE, *(source for module in modules for source in module.SOURCES)]
    for_hopper = [
        source
        for module in (test_mbarrier_forms, test_pipelines, test_tensor_maps, test_wgmma_forms)
        for source in module.SOURCES
    ]
    tested = handlers_used(test_command.WIDE_MOVE, "sm_100").union(*map(handlers_used, sources))
    tested = tested.union(*(handlers_used(source, "sm_90a") for source in for_hopper))
    assert [name for name, form in abi.forms().items() if form.handler not in tested] == []


@pytest.mark.parametrize("arch", ["sm_75", "sm_120"])
def test_the_oldest_and_newest_targets_need_no_other_forms(arch):
    assert len(handlers_used(test_math_library.SOURCE, arch)) > 100


@pytest.mark.parametrize(
    "instruction",
    [
        "add.sat.s32 %0, %0, %0;",
        "prmt.b32.f4e %0, %0, %0, %0;",
        "mov.u32 %0, %clock;",
        "vabsdiff.u32.u32.u32 %0, %0, %0;",
        "cvt.rn.satfinite.f16x2.f32 %0, 1.0, 2.0;",
        "cvt.rn.tf32.f32 %0, %0;",
        "ld.mmio.relaxed.sys.global.b32 %0, [%1];",
        "atom.cta.global.add.u32 %0, [%1], 1;",
        "fence.proxy.alias;",
        "mma.sync.aligned.m16n8k8.row.col.f16.f16.f16.f16 {%0,%0}, {%0,%0}, {%0}, {%0,%0};",
    ],
)
def test_an_unmodelled_form_is_refused(instruction):
    source = f'KERNEL run(int* x) {{\n asm volatile("{instruction}" : "+r"(*x) : "l"(x));\n}}'
    with expect_fault(rf"not modelled, in kernel run at test.cu:\d \(`{instruction.split()[0].rstrip(';')}"):
        kernel(source)


def test_an_operand_of_the_wrong_width_is_refused():
    ptx = b".version 8.0\n.target sm_75\n.entry run() { .reg .b64 wide; add.s32 wide, wide, 1; }"
    with expect_fault("a 64-bit register as a .s32 operand is not modelled"):
        load(ptx).get_function("run")


def test_an_external_call_is_refused():
    with expect_fault("external, indirect and recursive calls are not modelled"):
        kernel('KERNEL run() { printf("hello"); }')


def test_a_cubin_without_ptx_is_refused():
    with expect_fault("compile it with -lineinfo"):
        load(compile_cubin(expand("KERNEL run() {}"), line_info=False))
