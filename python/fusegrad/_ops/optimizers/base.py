"""The part of `torch.optim`'s contract that the two optimisers share."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..._core.checks import Check
from ..._core.routing import is_dtensor
from ..._core.torch_private import outside_compile
from . import Rule, Update, step

State = dict[str, Any]
# PyTorch's optimisers have these, so a group that is loaded from one may ask for them.
_UNSUPPORTED = ("amsgrad", "maximize", "differentiable")
# A schedule that ends at zero, as `LinearLR`'s may, can round to a rate just below it.
_ROUNDED_ZERO = -1e-12


@dataclass
class _Uncast:
    """Hides a tensor from `Optimizer.load_state_dict`, which casts to the parameter's dtype."""

    tensor: Tensor


def _hide_state(_: object, saved: State) -> State:
    def hidden(state: State) -> State:
        return {name: _Uncast(x) if isinstance(x, Tensor) else x for name, x in state.items()}

    return saved | {"state": {key: hidden(state) for key, state in saved["state"].items()}}


def _learning_rate(given: float | Tensor) -> float | Tensor:
    is_readable = not isinstance(given, Tensor) or (given.is_cpu and given.numel() == 1)
    return 0.0 if is_readable and _ROUNDED_ZERO < given < 0 else given


def state_dtype(parameter: Tensor) -> torch.dtype:
    return torch.promote_types(parameter.dtype, torch.float32)


def zeros_for_rows(parameter: Tensor, dtype: torch.dtype) -> Tensor:
    if is_dtensor(parameter):
        from .sharded import zeros_for_own_rows

        return zeros_for_own_rows(parameter, dtype)
    return parameter.new_zeros(parameter.shape[:1] or (1,), dtype=dtype)


class RowOptimizer(torch.optim.Optimizer):
    """A subclass names its state, and makes it in `_new_state`."""

    _check: ClassVar[Check]
    # The keys of the state, beside "step".
    _squares: ClassVar[str]
    _mean: ClassVar[str | None] = None

    def _new_state(self, parameter: Tensor) -> State:
        raise NotImplementedError

    def _state_dtype(self, parameter: Tensor) -> torch.dtype:
        return state_dtype(parameter)

    def _rule(self, group: State) -> Rule:
        check = self._check
        for name in _UNSUPPORTED:
            if group.get(name):
                raise check.error(f"{name} must be False, but is {group[name]}")
        betas = tuple(map(float, group["betas"])) if self._mean else ()
        if self._mean and len(betas) != 2:
            raise check.error(f"betas must be two numbers, but is {group['betas']}")
        numbers = float(group["eps"]), float(group["weight_decay"])
        seed = check.integer("seed", group["seed"])
        rule = Rule(_learning_rate(group["lr"]), betas, *numbers, seed)
        rule.validate()
        return rule

    def add_param_group(self, param_group: State) -> None:
        if isinstance(param_group, dict):
            self._rule(self.defaults | param_group)
        super().add_param_group(param_group)

    def load_state_dict(self, state_dict: State) -> None:
        """The state stays float32, where PyTorch's would take each parameter's dtype."""
        with self.register_load_state_dict_pre_hook(_hide_state):
            super().load_state_dict(state_dict)

    def __setstate__(self, state: State) -> None:
        """What does not fit is refused before anything is replaced."""
        defaults = state.get("defaults") or self.defaults
        for group in state["param_groups"]:
            self._rule(defaults | group)
            group.update(defaults | group)
        for parameter, own in state["state"].items():
            own.update({name: x.tensor for name, x in own.items() if isinstance(x, _Uncast)})
            if own and isinstance(parameter, Tensor):
                self._place(parameter, own)
        super().__setstate__(state)

    def _place(self, parameter: Tensor, state: State) -> None:
        names = [name for name in (self._squares, self._mean) if name]
        if missing := [name for name in ("step", *names) if name not in state]:
            raise self._check.error(f"a parameter's state must have {missing}, but has {[*state]}")
        shape = parameter.shape if self._mean else parameter.shape[:1] or (1,)
        for name in names:
            self._check.shape(name, state[name], shape)
            state[name] = state[name].to(parameter.device, self._state_dtype(parameter))
            if is_dtensor(parameter):
                from .sharded import placed_beside

                state[name] = placed_beside(parameter, state[name])
        state["step"] = torch.as_tensor(state["step"]).to(parameter.device, torch.int64)

    def _update(self, parameter: Tensor, grad: Tensor, number: int) -> Update:
        state = self.state[parameter]
        if "step" not in state:
            if parameter.layout != torch.strided:
                raise self._check.error(f"a parameter must be dense, but is {parameter.layout}")
            state |= self._new_state(parameter)
            state["step"] = torch.zeros((), dtype=torch.int64, device=parameter.device)
        mean = state[self._mean] if self._mean else None
        return Update(parameter, grad, state["step"], state[self._squares], mean, number)

    @outside_compile
    def _step_groups(self) -> None:
        # A parameter's place among all of them keeps its rounding apart from the others'.
        numbers = itertools.count()
        rules = [self._rule(group) for group in self.param_groups]
        with torch.no_grad():
            for rule, group in zip(rules, self.param_groups, strict=True):
                # One that is listed twice must not be written twice at once.
                places = zip(dict.fromkeys(group["params"]), numbers, strict=False)
                found = ((each, each.grad, number) for each, number in places)
                step(rule, [self._update(*each) for each in found if each[1] is not None])

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates each parameter that has a gradient. Returns what `closure` does, if given."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._step_groups()
        return loss
