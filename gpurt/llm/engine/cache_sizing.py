"""Decides how large the KV cache is."""

import gpurt
from gpurt.llm.engine.request import Request
from gpurt.llm.engine.runner import ModelRunner

_INITIAL_TOKENS = 4096
# The most of the free memory to take. The rest is for activations and, unless serving, for other programs.
_ON_DEMAND_SHARE = {"cuda": 0.5, "cpu": 0.25}
_SERVING_SHARE = {"cuda": 0.9, "cpu": 0.25}


class CacheSizer:
    """Starts the KV cache small and doubles it on demand, unless it has a fixed size or is reserved."""

    def __init__(self, runner: ModelRunner, context_length: int, nbytes: int | None, probe: Request) -> None:
        """`nbytes` fixes the size. `probe` is a request of one token, for loading the weights."""
        self._runner = runner
        self._probe = probe
        self._context_blocks = runner.blocks.blocks_for(context_length)
        self._is_fixed = self._is_at_limit = nbytes is not None
        self.failure: Exception = gpurt.errors.Fail("the KV cache has no room for this request")
        if nbytes is not None:
            least = self._context_blocks * runner.buffers.bytes_per_block
            if nbytes < least:
                raise ValueError(
                    f"kv_cache_bytes is {nbytes:,}, but a context of {context_length} tokens takes "
                    f"{least:,}; raise it or lower context_length"
                )
            runner.grow(nbytes // runner.buffers.bytes_per_block)

    def grow(self, wanted_blocks: int) -> bool:
        """Enlarges the cache to a power of two that holds `wanted_blocks`. Returns whether it grew."""
        if self._is_at_limit:
            return False
        total = self._runner.blocks.total_blocks
        target = 1 << (max(wanted_blocks, total + 1) - 1).bit_length()
        try:
            if not total:
                self._allocate_first_blocks()
            elif target <= self._context_blocks:
                self._runner.grow(target)
            else:
                self._grow_within(target, _ON_DEMAND_SHARE)
        except gpurt.errors.Fail as error:  # out of memory: the requests make do with what there is
            self.failure = error
        return self._runner.blocks.total_blocks > total

    def reserve(self, max_batch_size: int) -> None:
        """Takes at once all the memory that a server may use, up to a whole context for each request."""
        if not self._is_fixed:
            if not self._runner.blocks.total_blocks:
                self._allocate_first_blocks()
            self._grow_within(max_batch_size * self._context_blocks, _SERVING_SHARE)

    def _allocate_first_blocks(self) -> None:
        self._runner.grow(min(self._context_blocks, self._runner.blocks.blocks_for(_INITIAL_TOKENS)))

    def _grow_within(self, target: int, shares: dict[str, float]) -> None:
        """Grows to `target` blocks, or to the share of the free memory if that is less."""
        runner = self._runner
        if runner.decoder.device == "cuda" and not runner.has_run:
            # The first run uploads the weights, and only then is the free memory known.
            self._probe.blocks, self._probe.scheduled = [0], 1
            runner.run([self._probe], None)
        limit = max(runner.buffers.affordable_blocks(shares[runner.decoder.device]), self._context_blocks)
        self._is_at_limit = limit <= target
        if min(target, limit) > runner.blocks.total_blocks:
            runner.grow(min(target, limit))
