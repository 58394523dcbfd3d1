"""What the row optimisers share: the step, their state, and its way into a state dict and back."""

import inspect
import math
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from fastmlr._core import checks
from fastmlr.ops._runtime.cpu import module
from fastmlr.ops._runtime.reference_math import result_dtype
from fastmlr.ops._runtime.routing import BACKENDS
from fastmlr.ops.update_rows import BadGradientError, update_rows
from fastmlr.ops.update_rows.update import Rule, Update
from fastmlr.optim._gradients import rows_and_values

Group = dict[str, Any]

# Without the wrappers that keep them from being compiled. Those import the compiler, which takes
# seconds and more memory than a million rows of Adagrad's state.
_add_param_group = inspect.unwrap(Optimizer.add_param_group)
_zero_grad = inspect.unwrap(Optimizer.zero_grad)
_load_state_dict = inspect.unwrap(Optimizer.load_state_dict)


class RowOptimiser(Optimizer):
    _SQUARES: str  # the key of that part of a parameter's state, as in torch's own optimiser

    def _rule(self, group: Group) -> Rule:
        raise NotImplementedError

    def _squares_shape(self, parameter: Tensor) -> tuple[int, ...]:
        raise NotImplementedError

    def _check_settings(self, group: Group) -> None:
        rate = group["lr"]
        if isinstance(rate, Tensor) and rate.numel() != 1:
            raise ValueError(f"lr must be a number or a tensor of one, got {list(rate.shape)}")
        if not isinstance(rate, Tensor) or rate.is_cpu:
            checks.number("lr", float(rate) if isinstance(rate, Tensor) else rate, low=0)
        checks.number("eps", group["eps"], low=1e-30)
        checks.number("weight_decay", group["weight_decay"], low=0)

    def add_param_group(self, param_group: Group) -> None:
        """Adds parameters, with settings of their own.

        Args:
            param_group: "params", and any of the optimiser's arguments but `backend`.
        """
        checks.choice("backend", self.defaults["backend"], BACKENDS)
        if isinstance(param_group, dict):
            self._check_settings(self.defaults | param_group)
        _add_param_group(self, param_group)
        del param_group["backend"]  # it belongs to this machine, and not in a state dict

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Resets the gradients.

        Args:
            set_to_none: Otherwise a dense gradient is filled with zeros, and a sparse one emptied.
        """
        if torch.compiler.is_compiling():
            return super().zero_grad(set_to_none)
        _zero_grad(self, set_to_none)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates the rows that each gradient names, and all the rows for a dense one.

        A gradient that is not finite, or names a row that is not there, raises a `ValueError`, and
        no weight changes. A GPU is not waited for, so there a later step raises.

        Args:
            closure: Computes the gradients again, and returns the loss.

        Returns:
            What `closure` returns, if there is one.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if torch.compiler.is_compiling():  # it cannot trace sparse tensors, and has nothing to fuse
            torch.compiler.disable(self._take_step)()
        else:
            self._take_step()
        return loss

    def _take_step(self) -> None:
        capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        if not capturing:
            self._report_skipped_steps()
        updates: list[Update] = []
        place = 0  # seeds the rounding, which is then the same in every replica of a model
        for group in self.param_groups:
            rule = self._rule(group)
            if capturing and "initial_lr" in group and not getattr(rule.rate, "is_cuda", False):
                raise RuntimeError(
                    "a CUDA graph would keep this step's rate whatever the scheduler does; "
                    "give lr as a tensor on the GPU"
                )
            for parameter in group["params"]:
                place += 1
                if parameter.grad is not None and parameter.numel():
                    rows, values = rows_and_values(parameter.grad)
                    state = self._state_of(parameter, rule, group["catch_up"], capturing)
                    updates.append(Update(parameter, rows, values, *state, rule, place))
        norm = update_rows(updates, backend=self.defaults["backend"])
        if norm.is_cuda and not capturing:
            on_its_way = norm.to("cpu", non_blocking=True)
            self._norms.append((on_its_way, torch.cuda.current_stream(norm.device).record_event()))

    @property
    def _norms(self) -> deque[tuple[Tensor, torch.cuda.Event]]:
        """Of the GPU steps that are yet to be looked at, each with the event of its arrival."""
        return self.__dict__.setdefault("norms_in_flight", deque())

    def _report_skipped_steps(self) -> None:
        while self._norms and self._norms[0][1].query():
            if not math.isfinite(self._norms.popleft()[0]):
                raise BadGradientError(
                    "an earlier step was left out, as a gradient held NaN or an infinity, or named "
                    "a row that its weight lacks. No weight was changed by it, or by this one."
                )

    def _state_of(
        self, parameter: Tensor, rule: Rule, catch_up: bool, capturing: bool
    ) -> tuple[Tensor | None, Tensor, Tensor | None, Tensor]:
        """The means, squares, last steps and step count. Each is made when first it is needed."""
        state = self.state[parameter]
        wanted = ["step", self._SQUARES, *["exp_avg"] * (rule.beta1 > 0), *["last_step"] * catch_up]
        for key in wanted:
            if key not in state:
                if capturing:
                    raise RuntimeError(
                        "take a step before the capture, or each replay would start a new state"
                    )
                start = state["step"] if key == "last_step" else 0
                state[key] = self._allocate(parameter, key).fill_(start)
        if not catch_up:
            state.pop("last_step", None)  # it would fall behind
        return state.get("exp_avg"), state[self._SQUARES], state.get("last_step"), state["step"]

    def _allocate(self, parameter: Tensor, key: str) -> Tensor:
        if key in ("step", "last_step"):
            shape = () if key == "step" else tuple(parameter.shape[:1]) or (1,)
            dtype = torch.int64 if key == "step" else torch.int32
            return torch.empty(shape, dtype=dtype, device=parameter.device)
        shape = self._squares_shape(parameter) if key == self._SQUARES else parameter.shape
        dtype = result_dtype(parameter)
        if parameter.is_cpu and dtype == torch.float32:
            return module.empty_floats(math.prod(shape)).resize_(shape)
        return torch.empty(shape, dtype=dtype, device=parameter.device)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copies a state in. It keeps its precision, where torch would round it to the weights'.

        Args:
            state_dict: From `state_dict()`. If it does not fit, nothing changes.
        """
        before = {"state": self.state, "param_groups": self.param_groups}
        saved: dict[str, Any] = {}

        def keep_state_from_torch(_: Optimizer, given: dict[str, Any]) -> dict[str, Any]:
            saved.update(given)
            groups = [self._loaded_group(group) for group in given["param_groups"]]
            return {"state": {}, "param_groups": groups}

        def copy_state(_: Optimizer) -> None:
            numbers = (x for group in saved["param_groups"] for x in group["params"])
            parameters = (x for group in self.param_groups for x in group["params"])
            for number, parameter in zip(numbers, parameters, strict=True):
                for key, x in saved["state"].get(number, {}).items():
                    self.state[parameter][key] = self._loaded(parameter, key, x)
            groups: Any = before["param_groups"]
            for old, new in zip(groups, self.param_groups, strict=True):
                if isinstance(old["lr"], Tensor):  # which stays on its device
                    new["lr"] = old["lr"].fill_(float(new["lr"]))

        # After the user's hooks that come before loading, and before those that come after.
        with (
            self.register_load_state_dict_pre_hook(keep_state_from_torch),
            self.register_load_state_dict_post_hook(copy_state, prepend=True),
        ):
            try:
                _load_state_dict(self, state_dict)
            except ValueError:
                self.__setstate__(before)
                raise

    def _loaded_group(self, group: Group) -> Group:
        if unknown := [x for x in ("amsgrad", "maximize", "lr_decay") if group.get(x)]:
            raise ValueError(f"state_dict must not have {unknown[0]} set, got {group[unknown[0]]}")
        group = {x: self.defaults[x] for x in self.defaults if x != "backend"} | group
        self._check_settings(group)
        return group

    def _loaded(self, parameter: Tensor, key: str, saved: Any) -> Tensor:
        name = type(self).__name__
        keys = ("step", "last_step", self._SQUARES, *["exp_avg"] * ("betas" in self.defaults))
        if key not in keys:
            raise ValueError(f"state_dict must be that of a {name}, got one with {key!r}")
        own, saved = self._allocate(parameter, key), torch.as_tensor(saved)
        checks.shape(f"the saved {key}", saved, own.shape, f"for this {name}'s parameter")
        return own.copy_(saved)
