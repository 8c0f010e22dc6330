"""The peer on CPU PyTorch, with stand-ins for what only CUDA has: graphs and the packed int4 GEMM."""

import pytest

from bench.gpu.measure import measure

pytestmark = [pytest.mark.oracles, pytest.mark.sample]


@pytest.fixture(autouse=True)
def cuda_stand_ins(monkeypatch):
    import torch

    from bench.gpu.pytorch import runner

    def capture(program):
        outputs = program()

        def replay():
            for output, result in zip(outputs, program(), strict=True):
                output.copy_(result)

        return runner.Captured(replay, outputs)

    def pack(pairs, inner_k_tiles):
        assert pairs.dtype == torch.uint8 and pairs.is_contiguous()
        return pairs.view(torch.int32).reshape(len(pairs) // 8, -1, 32, inner_k_tiles // 2).clone()

    def multiply(x, packed, block_size, scales_and_zeros):
        assert x.dtype == torch.bfloat16 and x.is_contiguous() and scales_and_zeros.is_contiguous()
        pairs = packed.view(torch.uint8).reshape(8 * len(packed), -1)
        codes = torch.stack([pairs >> 4, pairs & 15], dim=-1).flatten(1).int()
        for_cpu = torch.ops.aten._convert_weight_to_int4pack_for_cpu(codes, 1)
        return torch.ops.aten._weight_int4pack_mm_for_cpu(x, for_cpu, block_size, scales_and_zeros)

    monkeypatch.setattr(runner, "capture", capture)
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_convert_weight_to_int4pack", pack, "CPU")
        library.impl("_weight_int4pack_mm", multiply, "CPU")
        yield


def test_every_workload_gives_the_float64_answer(workloads):
    for name, workload in workloads.items():
        figures = measure(workload, "bench.gpu.pytorch.runner:GraphRunner", True, device="cpu")
        assert figures["error"] > 0, name
        attends = not name.startswith(("gemm/", "network/resnet", "network/lstm"))
        assert figures.get("attention") == ("flash" if attends else None)


@pytest.mark.parametrize("name", ["network/bert-float16-x8", "network/resnet-float32-x32"])
def test_the_networks_compile(workloads, name):
    assert "items/s" in measure(
        workloads[name], "bench.gpu.pytorch.runner:CompiledRunner", True, device="cpu"
    )


@pytest.mark.parametrize("precision", ["float16", "int4"])
def test_one_compiled_block_serves_every_layer(workloads, precision):
    import torch

    torch.compiler.reset()
    with torch._dynamo.config.patch(error_on_recompile=True):
        workload = workloads[f"decode/llama-{precision}"]
        assert "tokens/s" in measure(workload, "bench.gpu.pytorch.runner:CompiledRunner", True, device="cpu")
