from collections.abc import Callable
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn


class GivenBuffers(nn.Module):
    """A module with buffers that its user gave, and that no initialiser could restore.

    They are saved and moved with it. They keep their values through the meta device and `to_empty`,
    and where a state dict lacks them. They keep float32 too, as a rare label's weight may overflow
    float16.
    """

    _GIVEN_BUFFERS: ClassVar[tuple[str, ...]]
    _values_off_meta: dict[str, Tensor] = {}  # noqa: RUF012 (it is replaced, never changed)

    def _place(self, name: str, values: Tensor, device: torch.device) -> None:
        kept = {other: x for other, x in self._values_off_meta.items() if other != name}
        self._values_off_meta = kept | ({name: values} if device.type == "meta" else {})
        self.register_buffer(name, values.to(device).contiguous())

    def _given_values(self) -> dict[str, Tensor]:
        """Of the buffers that are set, wherever those are known."""
        buffers = ((name, getattr(self, name)) for name in self._GIVEN_BUFFERS)
        values = {
            name: self._values_off_meta.get(name, x) if x.is_meta else x
            for name, x in buffers
            if x is not None
        }
        return {name: x for name, x in values.items() if not x.is_meta}

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Behind `to`, `half`, `to_empty` and their like."""
        before = self._given_values()
        super()._apply(fn, recurse)
        for name, values in before.items():
            moved = getattr(self, name)
            if moved.is_floating_point():
                values = values.to(torch.promote_types(moved.dtype, torch.float32))
            self._place(name, values, moved.device)
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """`state_dict` is torch's own copy. A buffer that is not set takes the saved values."""
        first, parameter = next(self.named_parameters())
        device = state_dict.get(prefix + first, parameter).device  # where `assign=True` puts it
        for name, values in self._given_values().items():
            state_dict.setdefault(prefix + name, values.to(device))
        for name in self._GIVEN_BUFFERS:
            if getattr(self, name) is None and prefix + name in state_dict:
                self._place(name, state_dict[prefix + name].clone(), parameter.device)
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle of 0.2 keeps these buffers out of its state dict."""
        super().__setstate__(state)
        for name in self._GIVEN_BUFFERS:
            if name in state["_buffers"]:
                self.register_buffer(name, getattr(self, name))
