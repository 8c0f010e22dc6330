"""What is timed: a seeded model, its inputs, its right answer and its cost, the same for every runtime."""

from bench.gpu.workloads.attention import AttentionWorkload
from bench.gpu.workloads.base import Cost, Workload
from bench.gpu.workloads.classifier import ResNet, ResNetWorkload
from bench.gpu.workloads.decoder import DecoderWorkload
from bench.gpu.workloads.encoder import Bert, BertWorkload
from bench.gpu.workloads.gemm import GemmWorkload
from bench.gpu.workloads.lstm import LstmWorkload

__all__ = [
    "AttentionWorkload",
    "Bert",
    "BertWorkload",
    "Cost",
    "DecoderWorkload",
    "GemmWorkload",
    "LstmWorkload",
    "ResNet",
    "ResNetWorkload",
    "Workload",
]
