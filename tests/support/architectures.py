"""The shapes of published decoders that `gpurt.llm.writer` does not list."""

from dataclasses import replace

from gpurt.llm.writer import LLAMA_3_1_8B

LLAMA_3_2_1B = replace(
    LLAMA_3_1_8B, layers=16, hidden_size=2048, mlp_size=8192, head_size=64, tied_embeddings=True
)
