"""A session's constants on the device. They stream there from the host, several at once."""

import contextlib
import os
import threading
import weakref
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from math import prod

from gpurt.backends.cuda.driver.memory import CudaAllocator, working
from gpurt.backends.cuda.driver.staging import CHUNK_BYTES, borrow_lane
from gpurt.backends.cuda.steps import WeightBuffer
from gpurt.prims.slabs import slabs

_UPLOADERS = min(os.cpu_count() or 1, 8)  # one thread copies or transposes far slower than the bus carries


class Weight:
    """In C order."""

    def __init__(self, allocator: CudaAllocator, buffer: WeightBuffer) -> None:
        purpose = f"a weight that comes from {buffer.recipe.origin}" if buffer.recipe.origin else "a weight"
        self._owner = allocator.reserve(int(buffer.nbytes), purpose)
        self.address: int = self._owner.ptr


class Weights:
    """Plans share them, and each lasts as long as a plan uses it."""

    def __init__(self, allocator: CudaAllocator) -> None:
        self._allocator = allocator
        self._stored: weakref.WeakValueDictionary[bytes, Weight] = weakref.WeakValueDictionary()
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def uploading(self, buffers: Collection[WeightBuffer]) -> Iterator[dict[WeightBuffer, Weight]]:
        """The missing ones travel while the body runs, and have arrived when it ends."""
        with self._lock:
            weights = dict(self._stored.items())
            missing = {each.recipe.key: each for each in buffers if each.recipe.key not in weights}
            weights |= {key: Weight(self._allocator, each) for key, each in missing.items()}
            pool = ThreadPoolExecutor(_UPLOADERS)
            try:
                uploads = [
                    pool.submit(self._upload, each, weights[each.recipe.key].address)
                    for each in sorted(missing.values(), key=lambda each: -each.nbytes)
                ]
                yield {each: weights[each.recipe.key] for each in buffers}
                for upload in uploads:
                    upload.result()
            finally:
                pool.shutdown(cancel_futures=True)
            self._stored.update(weights)

    def _upload(self, buffer: WeightBuffer, address: int) -> None:
        device_id = self._allocator.device_id
        slab_size = CHUNK_BYTES * prod(buffer.shape) // max(int(buffer.nbytes), 1)
        with working(device_id, "uploading a weight"), borrow_lane(device_id) as lane:
            try:
                for slab in slabs(buffer.recipe, buffer.shape, slab_size):
                    lane.upload_in_c_order(address, slab)
                    address += slab.nbytes
            finally:
                lane.stream.synchronize()
