"""Lowers the scan of a paged KV cache's block table, which runs once for all layers."""

from gpurt.backends.cuda.builder import StepBuilder
from gpurt.backends.cuda.kernel import CudaKernel
from gpurt.backends.cuda.ops.registry import lowers
from gpurt.backends.cuda.steps import reads, writes
from gpurt.prims import Node
from gpurt.prims.attention.block_table import BAD_PAST, BAD_STARTS, NOWHERE, SCAN_BLOCK_TABLE

_THREADS = 512
_KERNEL = CudaKernel.of(
    "attention/scan_block_table.cu", "scan_block_table", THREADS=_THREADS, NOWHERE=NOWHERE
)


@lowers(SCAN_BLOCK_TABLE)
def lower_block_table_scan(builder: StepBuilder, node: Node) -> None:
    builder.launch(
        _KERNEL,
        1,
        _THREADS,
        *[reads(builder.dense(tensor)) for tensor in node.operands],
        *[writes(builder.result(tensor)) for tensor in node.outputs],
        *node.operands[2].shape,
        *(node.attributes[name] for name in ("tokens", "blocks", "block_size", "longest")),
        *(builder.check(BAD_STARTS), builder.check(BAD_PAST)),
    )
