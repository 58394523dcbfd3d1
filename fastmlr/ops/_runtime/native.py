from torch import Tensor


def batched_shape(x: Tensor) -> tuple[int, ...]:
    return x.shape if x.ndim == 3 else (1, *x.shape)
