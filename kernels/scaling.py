"""The last step of a loss's chain rule."""

import triton
import triton.language as tl

BLOCK = tl.constexpr(4096)


@triton.jit(do_not_specialize=["count"])
def scale_unless_one(x: tl.tensor, stored_factor: tl.tensor, count: tl.int64) -> None:
    """In place. Most steps bring a factor of 1, which only the device can see without waiting."""
    factor = tl.load(stored_factor).to(tl.float32)
    if factor != 1:
        places = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
        if tl.program_id(0) < count // BLOCK:  # without a mask, the accesses are 16 bytes wide
            _scale(x + places, factor, None)
        else:
            _scale(x + places, factor, places < count)


@triton.jit
def _scale(addresses: tl.tensor, factor: tl.tensor, mask: tl.tensor | None) -> None:
    scaled = tl.load(addresses, mask).to(tl.float32) * factor
    tl.debug_barrier()  # whichever threads the compiler has read an element, they all have now
    tl.store(addresses, scaled, mask)
