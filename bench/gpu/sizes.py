"""How large the cases are: the real thing for a GPU, and a miniature for the emulator."""

from dataclasses import dataclass, replace

from bench.gpu.workloads import Bert, ResNet
from gpurt.llm.writer import LLAMA_3_1_8B, SMOLLM2_135M, Architecture
from tests.support.architectures import LLAMA_3_2_1B


@dataclass(frozen=True, kw_only=True)
class Sizes:
    timed: bool
    """Whether to report times. If not, the emulator's counts stand in for them."""
    llama: Architecture
    small_llama: Architecture
    smollm2: Architecture
    checked_decoder: Architecture
    bert: Bert
    bert_tokens: int
    resnet: ResNet
    lstm_hidden: tuple[int, ...]
    lstm_steps: int
    context: int
    """Tokens before a decode step, and in a prompt."""
    decode_steps: int
    clients: int
    served_tokens: int
    """The length of each client's replies."""
    decode_attention: tuple[int, ...]
    prefill_attention: tuple[int, ...]
    checked_tokens: int
    random_attention_cases: int
    cold_bytes: int
    """Reading this much leaves nothing older in the L2 cache."""
    run_bytes: int
    """Reading this much takes long enough to hide the fixed costs of a run."""


FULL = Sizes(
    timed=True,
    llama=LLAMA_3_1_8B,
    small_llama=LLAMA_3_2_1B,
    smollm2=SMOLLM2_135M,
    checked_decoder=replace(SMOLLM2_135M, layers=3, vocab_size=2048, tied_embeddings=False),
    bert=Bert(),
    bert_tokens=128,
    resnet=ResNet(),
    lstm_hidden=(128, 512),
    lstm_steps=150,
    context=1024,
    decode_steps=32,
    clients=64,
    served_tokens=256,
    decode_attention=(32768, 4096, 1024),
    prefill_attention=(4096, 1024),
    checked_tokens=301,
    random_attention_cases=4,
    cold_bytes=256 << 20,
    run_bytes=4 << 30,
)

_MINIATURE = Architecture(
    layers=2, hidden_size=128, mlp_size=256, heads=2, kv_heads=1, head_size=64, vocab_size=256
)
TINY = Sizes(
    timed=False,
    llama=_MINIATURE,
    small_llama=replace(_MINIATURE, layers=1, tied_embeddings=True),
    smollm2=replace(_MINIATURE, tied_embeddings=True),
    checked_decoder=_MINIATURE,
    bert=Bert(layers=2, width=64, head_size=32, vocabulary=500),
    bert_tokens=6,
    resnet=ResNet(stages=(1, 1), width=8, image_size=12, classes=10),
    lstm_hidden=(8,),
    lstm_steps=3,
    context=72,  # enough rows for the wgmma GEMM
    decode_steps=3,
    clients=3,
    served_tokens=4,
    decode_attention=(200,),
    prefill_attention=(260,),  # and for wgmma attention
    checked_tokens=37,
    random_attention_cases=1,
    cold_bytes=64 << 10,
    run_bytes=128 << 10,
)
