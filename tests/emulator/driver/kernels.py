"""A module's kernels: their limits, and running them on the core."""

import collections
import ctypes
import functools
import itertools
import math
from typing import NamedTuple

import numpy as np

from .. import hardware
from ..accounting import Conflict, LaunchRecord
from ..core import abi
from ..ptx import parser
from ..ptx.assembler import Program, UnmodelledStatement, assemble
from .errors import DriverError, Status, Violation
from .memory import Permissions
from .modules import Module
from .overlap import Footprint, RunningKernels

Extent = tuple[int, int, int]
_GUESSED_REGISTERS = 32  # for PTX that no ptxas has seen


class Kernel:
    """An assembled kernel with its function attributes: a `CUfunction`."""

    waits_expire = False  # whether a deadlocked `try_wait` returns false, instead of being a fault

    def __init__(self, module: Module, name: str):
        if name not in module.ptx.functions or not module.ptx.functions[name].is_kernel:
            raise DriverError(Status.NOT_FOUND, f"no kernel is called {name}")
        self.module, self.name = module, name
        self.program = self._assemble()
        self.static_shared_bytes = self.program.shared.static_bytes
        self.max_dynamic_shared_bytes = hardware.SHARED_BYTES_WITHOUT_OPT_IN - self.static_shared_bytes
        self.preferred_carveout = -1
        self.registers = module.register_counts.get(name, _GUESSED_REGISTERS)
        self.orders = itertools.cycle(range(len(abi.BLOCK_ORDERS)))

    @property
    def threads_that_registers_allow(self) -> int:
        # Registers go to warps in units of 256, from four equal files.
        per_warp = math.ceil(self.registers / 8) * 256
        return hardware.REGISTERS_PER_BLOCK // 4 // per_warp * 4 * abi.LANES

    @property
    def max_threads(self) -> int:
        declared = self.program.max_threads or hardware.MAX_THREADS_PER_BLOCK
        return min(declared, self.threads_that_registers_allow)

    def allow_dynamic_shared(self, nbytes: int) -> None:
        limit = self.module.hardware.shared_bytes_per_block - self.static_shared_bytes
        if not 0 <= nbytes <= limit:
            raise DriverError(
                Status.INVALID_VALUE, f"{nbytes} bytes of dynamic shared memory; {limit} would fit"
            )
        self.max_dynamic_shared_bytes = nbytes

    def blocks_per_multiprocessor(self, threads: int, dynamic_shared_bytes: int) -> int:
        device, threads = self.module.hardware, math.ceil(threads / abi.LANES) * abi.LANES
        shared = self.static_shared_bytes + dynamic_shared_bytes + device.reserved_shared_bytes
        return min(
            device.blocks_per_multiprocessor,
            min(device.threads_per_multiprocessor, self.threads_that_registers_allow) // threads,
            device.shared_bytes_per_multiprocessor // max(shared, 1),
        )

    def check_launch(self, grid: Extent, block: Extent, shared_bytes: int) -> None:
        extents = zip((*grid, *block), (*hardware.MAX_GRID, *hardware.MAX_BLOCK), strict=True)
        if (
            not all(1 <= extent <= limit for extent, limit in extents)
            or math.prod(block) > (self.program.max_threads or hardware.MAX_THREADS_PER_BLOCK)
            or self.program.required_block not in (None, block)
        ):
            raise DriverError(Status.INVALID_VALUE, f"{self.name} cannot take grid {grid} and block {block}")
        if math.prod(block) > self.threads_that_registers_allow:
            raise DriverError(
                Status.LAUNCH_OUT_OF_RESOURCES, f"block {block} at {self.registers} registers each"
            )
        if shared_bytes > self.max_dynamic_shared_bytes:
            allowed = self.max_dynamic_shared_bytes
            raise DriverError(
                Status.INVALID_VALUE, f"{shared_bytes} bytes of shared memory; {allowed} allowed"
            )

    def copy_arguments(self, pointers: int) -> bytes:
        """Returns the bytes of the parameter space, from an array of pointers to the arguments."""
        spans, packed = self.program.parameters, b""
        for (begin, end), pointer in zip(
            spans, (ctypes.c_void_p * len(spans)).from_address(pointers), strict=True
        ):
            packed = packed.ljust(begin, b"\0") + ctypes.string_at(pointer, end - begin)
        return packed

    def locate(self, pc: int) -> str:
        """Returns the source line and the PTX of an instruction."""
        return self.module.locate(self.program.statements[pc])

    def _assemble(self) -> Program:
        module = self.module
        addresses = {name: allocation.begin for name, allocation in module.variables.items()}
        try:
            return assemble(module.ptx, module.ptx.functions[self.name], addresses)
        except UnmodelledStatement as reason:
            raise Violation(f"{reason}, in kernel {self.name} at {module.locate(reason.statement)}") from None
        except parser.Unmodelled as reason:
            raise Violation(f"{reason}, in kernel {self.name}") from None


class Launch(NamedTuple):
    """A kernel launch, with its arguments as they were when it was issued."""

    kernel: Kernel
    grid: Extent
    block: Extent
    shared_bytes: int
    arguments: bytes
    permissions: Permissions
    dependent: bool

    def run(self, overlap: RunningKernels) -> LaunchRecord:
        kernel, violations = self.kernel, []
        if not kernel.module.loaded:
            raise Violation(f"kernel {kernel.name}: its module was unloaded before the graph was replayed")

        def find_window(address, nbytes, write, found):
            try:
                found[0] = abi.Window(*kernel.module.memory.window(address, nbytes, write, self.permissions))
            except Violation as violation:
                violations.append(str(violation))
            return not violations

        conflicts_at = (ctypes.c_uint64 * len(kernel.program.statements))()
        launch = self._for_core(overlap, find_window=abi.FindWindow(find_window), conflicts_at=conflicts_at)
        abi.library().run_kernel(launch)
        if launch.fault:
            raise Violation(
                f"{violations[0] if violations else launch.fault.decode()}, in kernel {kernel.name} "
                f"at {kernel.locate(launch.fault_pc)}, "
                f"block {tuple(launch.fault_block)}, thread {launch.fault_thread}{self._stalls(launch)}"
            )
        footprint = Footprint.of_launch(kernel.name, launch)
        overlap.add(footprint, launch.has_waited, launch.has_signalled_early)
        counts = (getattr(launch, name) for name in abi.COUNTS)
        conflicts = tuple(
            Conflict(conflicts_at[pc], functools.partial(kernel.locate, pc))
            for pc in np.flatnonzero(conflicts_at).tolist()
        )
        shared_bytes = self.shared_bytes + kernel.static_shared_bytes
        return LaunchRecord(
            kernel.name, self.grid, self.block, shared_bytes, *counts, int(self.dependent), conflicts
        )

    def _for_core(self, overlap: RunningKernels, **fields) -> abi.Launch:
        kernel, program = self.kernel, self.kernel.program
        return abi.Launch(
            code=program.code,
            register_lists=program.register_lists,
            constants=program.constants,
            shared_variables=b"".join(abi.SPAN.pack(*span) for span in program.shared.spans),
            parameters=self.arguments,
            earlier=b"".join(footprint.packed for footprint in overlap.running),
            earlier_count=len(overlap.running),
            outlasting_count=overlap.outlasting,
            code_count=len(program.statements),
            constant_count=len(program.constants) // abi.CONSTANT.size,
            shared_variable_count=len(program.shared.spans),
            parameter_bytes=len(self.arguments),
            register_bytes=program.register_bytes,
            local_bytes=program.local_bytes,
            dynamic_shared_base=program.shared.dynamic_base,
            dynamic_shared_bytes=self.shared_bytes,
            capability=kernel.module.hardware.capability,
            registers_per_thread=math.ceil(kernel.registers / 8) * 8,
            waits_expire=Kernel.waits_expire,
            grid=self.grid,
            block=self.block,
            order=next(kernel.orders),
            **fields,
        )

    def _stalls(self, launch: abi.Launch) -> str:
        """What each warp of a deadlocked block waits for, and where."""
        warps = collections.defaultdict(list)
        for warp, stall in enumerate(launch.stalls):
            if stall.awaited:
                warps[stall.pc, stall.awaited.decode()].append(str(warp))
        return "".join(
            f"; warp {', '.join(numbers)} at {self.kernel.locate(pc)} for {awaited}"
            for (pc, awaited), numbers in warps.items()
        )
