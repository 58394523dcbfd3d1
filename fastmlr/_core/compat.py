"""Every private name of torch, Triton, Accelerate and open_clip that fastmlr uses.

A release of theirs may drop any of these. Each is therefore looked up when it is called, never on
import, and is listed in `PRIVATE_NAMES`, where a test finds the ones that are gone.
"""

import ctypes
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

_Function = TypeVar("_Function", bound=Callable[..., Any])
PRIVATE_NAMES = (
    "accelerate.state:AcceleratorState._shared_state",
    "accelerate.state:GradientState._shared_state",
    "accelerate.state:PartialState._shared_state",
    "open_clip.transformer:VisionTransformer._embeds",
    "open_clip.transformer:VisionTransformer._pool",
    "torch._C:_AutoDispatchBelowAutograd",
    "torch._C:_are_functorch_transforms_active",
    "torch._C:_functorch.get_interpreter_stack",
    "torch._C:_autograd._get_current_graph_task_keep_graph",
    "torch._C:_dispatch_has_kernel_for_dispatch_key",
    "torch._C:_dispatch_isTensorSubclassLike",
    "torch._C:_is_tracing",
    "torch:Tensor._indices",
    "torch:Tensor._is_zerotensor",
    "torch:Tensor._values",
    "torch:Tensor._version",
    "torch.autograd:Function._backward_cls",
    "torch.autograd.forward_ad:_current_level",
    "torch.nn.parallel:DistributedDataParallel._get_active_ddp_module",
    "torch.nn.parallel:DistributedDataParallel._set_params_and_buffers_to_ignore_for_model",
    "triton.runtime.interpreter:_patch_lang_tensor",
)

# torch 2.11 warns of crashes even where a call sets `check_invariants`, as all of ours do.
warnings.filterwarnings("ignore", "Sparse invariant checks are implicitly", module=r"fastmlr\.")


def is_plain(x: Tensor) -> bool:
    """Whether x's memory holds its numbers, and nothing waits to see the operators called on it.

    False for subclasses, for the wrappers of torch.func, and under any dispatch mode.
    """
    return not (torch._C._dispatch_isTensorSubclassLike(x) or x.is_neg() or x._is_zerotensor())


def are_plain(tensors: Iterable[Tensor | None]) -> bool:
    """Whether all that are given are plain. It spells out `is_plain`, as `is_plain_call` does."""
    is_wrapped = torch._C._dispatch_isTensorSubclassLike
    for x in tensors:
        if x is not None and (is_wrapped(x) or x.is_neg() or x._is_zerotensor()):
            return False
    return True


def is_traced() -> bool:
    """Whether torch.compile or torch.jit is recording this code. `is_plain` sees other tracers."""
    return is_dynamo_compiling() or torch._C._is_tracing()


def is_transformed() -> bool:
    """Whether this code is traced or exported, or runs in forward mode or under torch.func."""
    return (
        is_dynamo_compiling()
        or torch.compiler.is_exporting()
        or torch._C._is_tracing()
        or forward_ad._current_level >= 0
        or torch._C._are_functorch_transforms_active()
    )


def is_plain_call(x: Tensor) -> bool:
    """Whether x `is_plain`, and nothing traces or transforms this code.

    It spells out the other tests, as each call of a function shows in a small op's time.
    """
    native = torch._C
    return not (
        is_dynamo_compiling()
        or native._is_tracing()
        or forward_ad._current_level >= 0
        or native._are_functorch_transforms_active()
        or native._dispatch_isTensorSubclassLike(x)
        or x.is_neg()
        or x._is_zerotensor()
    )


def call_backward_directly(rule: type[torch.autograd.Function]) -> None:
    """Spares each backward pass torch's search for `backward`, which takes a few microseconds."""
    if node := getattr(rule, "_backward_cls", None):
        node.apply = rule.backward


def openmp_functions() -> list[int]:
    """The addresses of GOMP_parallel and omp_get_thread_num in torch's OpenMP, if it has one.

    GCC's, LLVM's and Intel's runtimes all export them, and a library's handle reaches the symbols
    of all that it links.
    """
    try:
        library = ctypes.CDLL(torch._C.__file__)
        functions = library.GOMP_parallel, library.omp_get_thread_num
    except AttributeError:
        return []
    return [ctypes.c_size_t.from_buffer(function).value for function in functions]


def write_count(x: Tensor) -> int:
    """Rises with each write in place. A tensor made under inference mode has none."""
    return x._version


def sparse_parts(x: Tensor) -> tuple[Tensor, Tensor]:
    """A sparse COO tensor's indices and values, as they are: coalescing waits for the device."""
    return x._indices(), x._values()


def has_kernel(operator: str, dispatch_key: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(operator, dispatch_key)


def running_ddp() -> Any:
    """The `DistributedDataParallel` whose forward pass is running, or None."""
    return torch.nn.parallel.DistributedDataParallel._get_active_ddp_module()


def has_communication_hook(ddp: torch.nn.Module) -> bool:
    return bool(vars(ddp)["_comm_hooks"])


def hide_from_ddp(model: torch.nn.Module, names: set[str]) -> None:
    """`DistributedDataParallel` will neither copy nor average these parameters and buffers."""
    ddp = torch.nn.parallel.DistributedDataParallel
    ddp._set_params_and_buffers_to_ignore_for_model(model, names)


def in_forward_mode() -> bool:
    """Whether tensors may carry forward-mode tangents, as under `torch.func.jvp`."""
    return forward_ad._current_level >= 0


def in_functional_gradient() -> bool:
    """Whether `torch.func.grad`, `vjp` or `jacrev` is running. `vmap` alone does not count."""
    if not torch._C._are_functorch_transforms_active():
        return False
    if torch.compiler.is_compiling():  # it cannot list the transforms
        return True
    return any(x.key().name != "Vmap" for x in torch._C._functorch.get_interpreter_stack())


def backward_keeps_graph() -> bool:
    """Whether the running backward pass has `retain_graph=True`. True outside of one."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def constant_when_compiled(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, without the seconds of importing the compiler."""
    function.__dict__["_dynamo_marked_constant"] = True
    return function


def below_autograd() -> Any:
    """A context in which operators skip their autograd rules."""
    return torch._C._AutoDispatchBelowAutograd()


@contextmanager
def own_accelerate_state() -> Iterator[None]:
    """Accelerate keeps one precision and device for a whole process. This sets them aside.

    A process group that is running stays, and the next `Accelerator` joins it.
    """
    from accelerate.state import AcceleratorState, GradientState, PartialState

    states = [x._shared_state for x in (AcceleratorState, GradientState, PartialState)]
    before = [dict(state) for state in states]
    for state in states:
        state.clear()
    try:
        yield
    finally:
        for state, values in zip(states, before, strict=True):
            state.clear()
            state.update(values)


def vit_tokens(vit: Any, images: Tensor) -> Tensor:
    """What an open_clip ViT gives its first block."""
    tokens: Tensor = vit._embeds(images)
    return tokens


def vit_pooled(vit: Any, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """An open_clip ViT's feature of the whole image and its patches, from its last block's."""
    whole, patches = vit._pool(tokens)
    return whole, patches


@cache
def mend_triton_loop_bounds() -> None:
    """Triton 3.6's interpreter takes int() of a one-element array, which NumPy 2.4 refuses."""
    from triton.runtime import interpreter

    patch = interpreter._patch_lang_tensor

    def patch_and_mend(tensor: type, scope: Any) -> None:
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda x: int(x.handle.data.item()))

    interpreter._patch_lang_tensor = patch_and_mend
