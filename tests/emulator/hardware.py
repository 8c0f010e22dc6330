"""The GPUs that can be emulated, with the limits that NVIDIA documents for them."""

import importlib.metadata
from dataclasses import dataclass

KB = 1024
RUNTIME_VERSION = 12000 if any(importlib.metadata.distributions(name="cupy-cuda12x")) else 13000
NVIDIA = 0x10DE
MEMORY_BYTES = 80 * KB**3
MAX_THREADS_PER_BLOCK = 1024
MAX_BLOCK = (1024, 1024, 64)
MAX_GRID = (2**31 - 1, 65535, 65535)
REGISTERS_PER_BLOCK = 65536
SHARED_BYTES_WITHOUT_OPT_IN = 48 * KB


@dataclass(frozen=True)
class Hardware:
    name: str
    product_id: int
    capability: int
    multiprocessors: int
    shared_bytes_per_block: int  # with the opt-in
    threads_per_multiprocessor: int
    blocks_per_multiprocessor: int
    l2_bytes: int

    @property
    def reserved_shared_bytes(self) -> int:
        return KB if self.capability >= 80 else 0

    @property
    def shared_bytes_per_multiprocessor(self) -> int:
        return self.shared_bytes_per_block + self.reserved_shared_bytes

    def runs_cubin_for(self, capability: int) -> bool:
        return capability // 10 == self.capability // 10 and capability <= self.capability

    def describe(self, bus: int) -> list[tuple[int, str | None, int]]:
        """Returns each attribute's cudaDeviceAttr number, its name in cudaDeviceProp, and its value."""
        return [
            (75, "major", self.capability // 10),
            (76, "minor", self.capability % 10),
            (16, "multiProcessorCount", self.multiprocessors),
            (10, "warpSize", 32),
            (1, "maxThreadsPerBlock", MAX_THREADS_PER_BLOCK),
            (39, "maxThreadsPerMultiProcessor", self.threads_per_multiprocessor),
            (106, "maxBlocksPerMultiProcessor", self.blocks_per_multiprocessor),
            (12, "regsPerBlock", REGISTERS_PER_BLOCK),
            (82, "regsPerMultiprocessor", REGISTERS_PER_BLOCK),
            (8, "sharedMemPerBlock", SHARED_BYTES_WITHOUT_OPT_IN),
            (97, "sharedMemPerBlockOptin", self.shared_bytes_per_block),
            (81, "sharedMemPerMultiprocessor", self.shared_bytes_per_multiprocessor),
            (111, "reservedSharedMemPerBlock", self.reserved_shared_bytes),
            (9, "totalConstMem", 64 * KB),
            (38, "l2CacheSize", self.l2_bytes),
            (13, None, 1_500_000),  # the clock and the memory's in kHz, and the bus in bits; all nominal
            (36, None, 2_000_000),
            (37, None, 4096),
            (41, "unifiedAddressing", 1),
            (19, "canMapHostMemory", 1),
            (31, "concurrentKernels", 1),
            (18, "integrated", 0),
            (50, "pciDomainID", 0),
            (33, "pciBusID", bus),
            (34, "pciDeviceID", 0),
            # Features that the emulator does not model.
            (83, "managedMemory", 0),
            (88, "pageableMemoryAccess", 0),
            (95, "cooperativeLaunch", 0),
            (115, "memoryPoolsSupported", 0),
            *((number, None, limit) for number, limit in enumerate((*MAX_BLOCK, *MAX_GRID), start=2)),
        ]


ARCHITECTURES = {
    f"sm_{device.capability}": device
    for device in (
        Hardware("Emulated V100", 0x1DB5, 70, 80, 96 * KB, 2048, 32, 6 * KB**2),  # too old for CUDA 13
        Hardware("Emulated T4", 0x1EB8, 75, 40, 64 * KB, 1024, 16, 4 * KB**2),
        Hardware("Emulated A100", 0x20B2, 80, 108, 163 * KB, 2048, 32, 40 * KB**2),
        Hardware("Emulated A10", 0x2236, 86, 72, 99 * KB, 1536, 16, 6 * KB**2),
        Hardware("Emulated L40S", 0x26B9, 89, 142, 99 * KB, 1536, 24, 96 * KB**2),
        Hardware("Emulated H100", 0x2330, 90, 132, 227 * KB, 2048, 32, 50 * KB**2),
        Hardware("Emulated B200", 0x2901, 100, 148, 227 * KB, 2048, 32, 126 * KB**2),
        Hardware("Emulated RTX 5090", 0x2B85, 120, 170, 99 * KB, 1536, 24, 96 * KB**2),
    )
}
