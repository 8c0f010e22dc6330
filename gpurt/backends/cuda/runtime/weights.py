"""A session's constants on the device. They stream there from the host, several at once."""

from collections.abc import Callable, Collection
from math import prod

from gpurt.backends.cuda.driver.memory import CudaAllocator, using_device
from gpurt.backends.cuda.driver.staging import CHUNK_BYTES, borrow_staging_ring
from gpurt.backends.cuda.steps import WeightBuffer
from gpurt.concurrency import parallel_map
from gpurt.prims.constant_chunks import evaluate_in_chunks
from gpurt.runtime.weights import WeightStore


class DeviceWeight:
    """The device allocation of one weight, which is stored in C order."""

    def __init__(self, allocator: CudaAllocator, buffer: WeightBuffer) -> None:
        origin = buffer.constant.origin
        purpose = f"a weight that comes from {origin}" if origin else "a weight"
        self._owner = allocator.reserve(int(buffer.nbytes), purpose)
        self.address: int = self._owner.ptr


class CudaWeights:
    """The weights that a session has on the GPU."""

    def __init__(self, allocator: CudaAllocator) -> None:
        self._allocator = allocator
        self._store: WeightStore[bytes, DeviceWeight] = WeightStore()

    def upload(
        self, buffers: Collection[WeightBuffer], meanwhile: Callable[[], object] | None = None
    ) -> dict[WeightBuffer, DeviceWeight]:
        """Returns the device copy of each buffer, uploading the missing ones while `meanwhile` runs."""

        def create(missing: dict[bytes, WeightBuffer]) -> dict[bytes, DeviceWeight]:
            weights = {key: DeviceWeight(self._allocator, buffer) for key, buffer in missing.items()}
            largest_first = sorted(missing, key=lambda key: -missing[key].nbytes)
            # One thread copies or transposes far slower than the bus carries.
            parallel_map(
                lambda key: self._upload(missing[key], weights[key]), largest_first, meanwhile=meanwhile
            )
            return weights

        weights = self._store.get_or_create({each.constant.key: each for each in buffers}, create)
        return {each: weights[each.constant.key] for each in buffers}

    def _upload(self, buffer: WeightBuffer, weight: DeviceWeight) -> None:
        """Evaluates a constant in chunks, and copies each to the device through pinned memory."""
        device_id, address = self._allocator.device_id, weight.address
        chunk_size = CHUNK_BYTES * prod(buffer.shape) // max(int(buffer.nbytes), 1)
        with using_device(device_id, "uploading a weight"), borrow_staging_ring(device_id) as ring:
            try:
                for chunk in evaluate_in_chunks(buffer.constant, buffer.shape, chunk_size):
                    ring.upload_in_c_order(address, chunk)
                    address += chunk.nbytes
            finally:
                ring.stream.synchronize()
