"""Makes Triton's interpreter report what would go wrong on a GPU, and trims its overhead.

The interpreter runs one program at a time, as if on one thread, so a race gives the right answer.
Here any two accesses to an element, one of them a store, must come from the same program and have
a barrier between them. Every access must also lie within one of the kernel's tensors.
"""

import dataclasses

import numpy as np
import torch
from triton.runtime import interpreter


class Region:
    """A tensor's memory, and the interval in which each element was last read and written."""

    def __init__(self, x):
        self.start, self.width = x.data_ptr(), x.element_size()
        last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
        self.end = self.start + (last + 1) * self.width
        # Kernels store only to contiguous tensors.
        self.history = np.zeros((2, x.numel()), np.int32) if x.is_contiguous() else None


class Launch:
    def __init__(self, arguments):
        self.regions = [Region(x) for x in arguments if torch.is_tensor(x) and x.numel()]
        self.interval = self.first_interval = 0  # an interval ends at a barrier

    def barrier(self):
        self.interval += 1

    def next_program(self):
        self.barrier()
        self.first_interval = self.interval

    def access(self, pointers, mask, storing):
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        if not addresses.size:
            return
        low, high = addresses.min(), addresses.max()
        region = next((r for r in self.regions if r.start <= low and high < r.end), None)
        assert region is not None, "an access out of bounds"
        if region.history is None and not storing:
            return
        elements = (addresses - region.start) // region.width
        read, written = region.history
        earlier = region.history[:, elements] if storing else written[elements]
        assert not (earlier == self.interval).any(), "a race between threads"
        assert not ((earlier > 0) & (earlier < self.first_interval)).any(), (
            "a race between programs"
        )
        (written if storing else read)[elements] = self.interval


def install(patches):
    launches, prepared = [], {}

    def before(owner, name, action):
        original = getattr(owner, name)

        def wrapper(self, *arguments, **options):
            action(*arguments)
            return original(self, *arguments, **options)

        patches.setattr(owner, name, wrapper)

    def start(*arguments):
        launches[:] = [Launch(arguments)]
        prepared.clear()

    builder = interpreter.InterpreterBuilder
    before(interpreter.GridExecutor, "__call__", start)
    before(builder, "set_grid_idx", lambda *_: launches[0].next_program())
    before(builder, "create_barrier", lambda: launches[0].barrier())
    before(builder, "create_masked_load", lambda at, mask, *_: launches[0].access(at, mask, False))
    before(
        builder, "create_masked_store", lambda at, _, mask, *__: launches[0].access(at, mask, True)
    )

    # A tensor core gives equal columns equal bits. NumPy's float32 product does not.
    def dot(_, left, right, start, *__):
        total = left.data.astype(np.float64) @ right.data.astype(np.float64) + start.data
        return interpreter.TensorHandle(total.astype(start.data.dtype), start.dtype.scalar)

    patches.setattr(builder, "create_dot", dot)

    # Half of the interpreter's time goes on setting the language up again at each call of a
    # function, and on computing overflow conditions that it then ignores.
    prepare = interpreter._patch_lang

    def prepare_once(function):
        if function.__module__ not in prepared:
            prepared[function.__module__] = prepare(function)
        return prepared[function.__module__]

    patches.setattr(interpreter, "_patch_lang", prepare_once)
    running = interpreter.interpreter_builder
    options = dataclasses.replace(running.options, sanitize_overflow=False)
    patches.setattr(running, "options", options)
