"""Takes a hand-written Triton kernel for `smacof_stress` through `check` and `bench`.

Without a GPU the kernel runs in Triton's interpreter, where its time means nothing. The same from
the command line: fastmlr check smacof_stress --with examples/own_kernel.py:stress --quick
"""

import os

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if DEVICE == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported

import triton  # noqa: E402
import triton.language as tl  # noqa: E402

import fastmlr  # noqa: E402

TILE = 8 if DEVICE == "cuda" else 32  # points; the interpreter is faster on few, large tiles


@triton.jit
def stress_kernel(z, delta, w, terms, gradient, n, m, TILE: tl.constexpr, WIDTH: tl.constexpr):
    """A program owns TILE points i of one problem, and meets every other point j."""
    first = tl.program_id(1) * n  # this problem's first row
    i, c = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None], tl.arange(0, WIDTH)[None, :]
    own = tl.load(z + (first + i) * m + c, (i < n) & (c < m), 0)
    total, pull = tl.zeros((TILE, 1), tl.float32), tl.zeros((TILE, WIDTH), tl.float32)
    for start in range(0, n, TILE):
        j = start + tl.arange(0, TILE)
        others = tl.load(z + (first + j[:, None]) * m + c, (j[:, None] < n) & (c < m), 0)
        # Direct differences, [i, j, c]. ‖a‖² + ‖b‖² − 2a·b would fail check's tight clusters.
        apart = own[:, None, :] - others[None, :, :]
        d = tl.sqrt(tl.sum(apart * apart, 2))
        pair, ij, ji = (i < n) & (j < n) & (i != j), (first + i) * n + j, (first + j) * n + i
        miss_ij, miss_ji = d - tl.load(delta + ij, pair, 0), d - tl.load(delta + ji, pair, 0)
        w_ij, w_ji = tl.load(w + ij, pair, 0), tl.load(w + ji, pair, 0)
        total += tl.sum(w_ij * miss_ij * miss_ij, 1, keep_dims=True)
        slope = 2 * (w_ij * miss_ij + w_ji * miss_ji) / tl.where(d > 0, d, 1)
        pull += tl.sum(slope[:, :, None] * apart, 1)
    tl.store(terms + first + i, total, i < n)
    tl.store(gradient + (first + i) * m + c, pull, (i < n) & (c < m))


class Stress(torch.autograd.Function):
    @staticmethod
    def forward(ctx, z, delta, w):
        n, m = z.shape[-2:]
        terms, gradient = z.new_empty(z.shape[:-1]), torch.empty_like(z)
        grid = triton.cdiv(n, TILE), terms.numel() // n
        stress_kernel[grid](z, delta, w, terms, gradient, n, m, TILE, triton.next_power_of_2(m))
        ctx.save_for_backward(gradient)
        return terms.sum(dim=-1)

    @staticmethod
    def backward(ctx, upstream):
        return ctx.saved_tensors[0] * upstream[..., None, None], None, None


def stress(z, dissimilarity, weights=None):
    """The op's own signature, less `backend`."""
    if z.shape[-1] > 512 or (z.ndim == 3 and len(z) > 65_535):  # `check` names what is skipped
        raise NotImplementedError("a program holds whole rows, and a grid 65,535 problems")
    weights = torch.ones_like(dissimilarity) if weights is None else weights
    pairs = (x.expand(*z.shape[:-1], -1) for x in (dissimilarity, weights))
    return Stress.apply(*(x.float().contiguous() for x in (z, *pairs)))


if __name__ == "__main__":
    where = {"device": DEVICE, "quick": DEVICE == "cpu"}  # the long cases are slow to interpret
    print(fastmlr.testing.check("smacof_stress", stress, **where))
    report = fastmlr.testing.bench("smacof_stress", stress, shape={"n": 128, "m": 64}, **where)
    print(report)
    report.save("runs/own-kernel.json")
    report.plot("runs/own-kernel.png")
