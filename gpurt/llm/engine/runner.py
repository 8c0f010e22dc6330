"""What the engine needs of the code that executes a step, and the growth of the KV cache behind it."""

import abc

import gpurt
from gpurt.llm.engine.block_manager import BlockManager
from gpurt.llm.engine.decoder import DecoderSession
from gpurt.llm.engine.kv_cache import KvCacheBuffers
from gpurt.llm.engine.request import Request
from gpurt.llm.sampler import Sampler, SamplerTables


class ModelRunner(abc.ABC):
    """Runs the decoder on scheduled requests, over a KV cache whose blocks `blocks` hands out."""

    max_speculating: int
    """The largest batch in which drafts are worth verifying, or 0 if the model cannot take them back."""

    def __init__(self, decoder: DecoderSession, blocks: BlockManager, buffers: KvCacheBuffers) -> None:
        self.decoder = decoder
        self.blocks = blocks
        self.buffers = buffers
        self.sampler_tables = SamplerTables(decoder.vocab_size, decoder.device)
        self.has_run = False

    @abc.abstractmethod
    def split(self, batch: list[Request]) -> list[list[Request]]:
        """Divides a step's requests into groups that one run of the graph can serve."""

    @abc.abstractmethod
    def run(self, group: list[Request], options: gpurt.RunOptions | None) -> Sampler:
        """Computes a group's scheduled tokens, and returns the sampler that holds what it chose.

        Each request has one row there, and one more for each token of its draft.
        """

    @abc.abstractmethod
    def drop_bindings(self) -> None:
        """Forgets the IO bindings that it keeps between steps."""

    def grow(self, total_blocks: int) -> None:
        """Enlarges the KV cache, keeping its contents."""
        self.drop_bindings()
        self.buffers.grow(total_blocks)
        self.blocks.resize(total_blocks)
