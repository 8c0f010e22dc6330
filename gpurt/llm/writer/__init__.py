"""Writes Llama-style decoders as ONNX, in the form that onnxruntime-genai's model builder gives them."""

from gpurt.llm.writer.architecture import LLAMA_3_1_8B, SMOLLM2_135M, Architecture
from gpurt.llm.writer.rotary import LinearScaling, Llama3Scaling, YarnScaling
from gpurt.llm.writer.seeded import write_seeded_model

__all__ = [
    "LLAMA_3_1_8B", "SMOLLM2_135M", "Architecture", "LinearScaling", "Llama3Scaling", "YarnScaling",
    "write_seeded_model",
]  # fmt: skip
