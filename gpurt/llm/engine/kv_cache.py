"""The memory of the KV cache, which grows as far as the free memory allows."""

import math

import psutil

import gpurt
from gpurt.llm.engine.decoder import DecoderSession


class KvCacheBuffers:
    """One device buffer for each layer's keys, values or state, all with the same number of blocks."""

    def __init__(self, decoder: DecoderSession, block_size: int) -> None:
        self._decoder = decoder
        self._block_size = block_size
        self._block_bytes = {
            tensor: math.prod(tensor.shape(1, block_size)) * tensor.dtype.itemsize
            for tensor in decoder.carried
        }
        self.bytes_per_block = sum(self._block_bytes.values())
        self.total_blocks = 0
        self._buffers: dict[str, gpurt.OrtValue] = {}

    def affordable_blocks(self, share: float) -> int:
        """Returns how many blocks fit in a share of the memory that is free, or is the cache's already."""
        is_cuda = self._decoder.device == "cuda"
        free = gpurt.get_free_gpu_memory() if is_cuda else psutil.virtual_memory().available
        return int(share * (free / self.bytes_per_block + self.total_blocks))

    def grow(self, total_blocks: int) -> None:
        """Moves the contents to larger buffers, one at a time. Earlier bindings must not run again."""
        device = self._decoder.device
        for tensor in self._decoder.carried:
            old = self._buffers.get(tensor.past)
            if old and old.shape()[0] >= total_blocks:  # by an attempt that ran out of memory later
                continue
            shape, dtype = tensor.shape(total_blocks, self._block_size), tensor.dtype.type
            larger = gpurt.OrtValue.ortvalue_from_shape_and_type(shape, dtype, device, 0)
            if old:
                larger.update_inplace(old, prefix=True)
            self._buffers[tensor.past] = larger
        self.total_blocks = total_blocks

    def bind(self, first_block: int, count: int) -> gpurt.IOBinding:
        """Returns a binding with a range of blocks as both past and present, to be updated in place."""
        binding = self._decoder.session.io_binding()
        for tensor, block_bytes in self._block_bytes.items():
            address = self._buffers[tensor.past].data_ptr() + first_block * block_bytes
            view = (
                self._decoder.device,
                0,
                tensor.dtype.type,
                tensor.shape(count, self._block_size),
                address,
            )
            binding.bind_input(tensor.past, *view)
            binding.bind_output(tensor.present, *view)
        return binding
