"""Tells the emulator which parts of gpurt's arena each step may touch.

One allocation holds all of a plan's temporaries, so an overrun from one into the next would go unseen.
"""

import functools

from . import confine, poison


def confine_steps(module) -> None:
    """Patches `CudaExecutable` to fill its arena with NaN, and to confine each step to its buffers."""
    from gpurt import dims
    from gpurt.backends.cuda.steps import CountersBuffer, LibraryCall, TensorMap, pointers

    executable = module.CudaExecutable
    enqueue, enqueue_step = executable._enqueue_steps, executable._enqueue_step

    def extent(step, buffer):
        """The bytes that a step may touch: more than the buffer's only if its rows were rounded up."""
        if not isinstance(step, LibraryCall) or step.rows is None or buffer not in step.rows.buffers:
            return buffer.nbytes
        given = next(each for each in step.arguments if isinstance(each, dims.Sym))
        return buffer.nbytes // step.rows.count * given

    @functools.wraps(enqueue)
    def enqueue_on_poison(self, context, stream, *rest):
        layout = self._layout
        if stream is context.stream and not layout.copied_inputs:
            poison(context.arena + layout.block_bytes, layout.arena_bytes - layout.block_bytes, stream)
        enqueue(self, context, stream, *rest)

    @functools.wraps(enqueue_step)
    def enqueue_confined(self, step, context, stream, addresses, symbol_values):
        layout = self._layout
        # A captured step serves every size up to the plan's bounds. A direct one has exact sizes.
        size_of = (
            functools.partial(dims.evaluate, symbol_values=symbol_values)
            if stream is context.stream
            else dims.upper_bound
        )
        ranges = [(context.arena, layout.slot_bytes, False)]
        for pointer in pointers(step):
            buffer = pointer.buffer
            if buffer in layout.offsets:
                writable = pointer.writes or isinstance(buffer, CountersBuffer)
                # A tensor map spans the plan's bounds, so a last tile reads rows past the real ones.
                nbytes = (dims.upper_bound if isinstance(pointer, TensorMap) else size_of)(
                    extent(step, buffer)
                )
                ranges.append((context.arena + layout.offsets[buffer], nbytes, writable))
        confine(context.arena, context.arena_bytes, ranges)
        enqueue_step(self, step, context, stream, addresses, symbol_values)

    executable._enqueue_steps, executable._enqueue_step = enqueue_on_poison, enqueue_confined
