"""The `forward` of a traced module: it finds the plan that serves a call, or makes one."""

import weakref
from types import FunctionType
from typing import TYPE_CHECKING, Any

import torch
from torch.compiler import is_compiling
from torch.nn import Module

from ..._core.routing import is_jit_tracing, portable_requested
from ..._core.torch_private import outside_compile, transforms_active
from ..._layers.checkpoints import in_backward, unpack_hook
from ..._layers.interception import is_watched
from ..._layers.scripting import Run
from ..assumptions import ABSENT
from ..refusal import Refusal
from .calls import Call, original_code_only
from .inputs import History

if TYPE_CHECKING:
    from .plan import Plan

# The attribute under which a module keeps its `Plans`.
PLANS = "_fusegrad_plans"
# A setting that changes at every step must not cost a trace each time. Past this many, each trace
# waits for twice as many calls as the one before it did.
_FREE_TRACES = 16


class Plans:
    """Those of one module, the latest used first. A copy of the module starts without any."""

    def __init__(self, module: Module) -> None:
        self.owner = weakref.ref(module)
        self.known: list[Plan] = []
        self._history, self._traces, self._misses = History(), 0, 0
        self._was_throttled = False
        # The choices that a checkpoint may have to repeat, oldest first. None is the original code.
        self._promised: dict[Plan | None, weakref.WeakSet[FunctionType]] = {}

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(None), ()

    def find(self, kind: type, module: Module, call: Call) -> "tuple[Plan, list[Any]] | None":
        """A checkpoint's second pass goes the way that its first did, whatever came between."""
        hook = unpack_hook()
        if type(hook) is not FunctionType:
            return self._search(kind, module, call)
        # A hook lives as long as the tensors that were saved through it.
        self._promised = {plan: hooks for plan, hooks in self._promised.items() if hooks}
        for plan in self._promised:
            if (values := plan.values_for(call) if plan else []) is not None:
                break
        else:
            plan, values = self._search(kind, module, call) or (None, [])
        self._promised.setdefault(plan, weakref.WeakSet()).add(hook)
        return (plan, values) if plan else None

    def _search(self, kind: type, module: Module, call: Call) -> "tuple[Plan, list[Any]] | None":
        # A reentrant checkpoint has no hook, but must draw the same dropout masks twice.
        is_second_pass = in_backward()
        if is_second_pass and self._was_throttled:
            return None
        self._was_throttled = False
        # A plan without a graph may also claim calls that it has not measured.
        for plan in sorted(self.known, key=lambda each: each.reason is not None):
            if (values := plan.values_for(call)) is not None:
                if plan is not self.known[0]:
                    self.known = [plan, *(each for each in self.known if each is not plan)]
                return plan, values
        self._misses += 1
        excess = self._traces - _FREE_TRACES
        if excess >= 0 and self._misses <= 2**excess and not is_second_pass:
            self._was_throttled = True
            return None
        from .planning import plan_for

        self._traces, self._misses = self._traces + 1, 0
        plan = plan_for(kind, module, call, self._history)
        self.known = [plan, *self.known][:_FREE_TRACES]
        values = plan.values_for(call)
        return None if values is None else (plan, values)


def plans_of(module: Module) -> Plans | None:
    plans = module.__dict__.get(PLANS)
    return plans if plans is not None and plans.owner() is module else None


def _must_yield(module: Module) -> bool:
    if is_watched(module) or transforms_active() or is_jit_tracing() or portable_requested():
        return True
    # A plan waits for the device, which a capture cannot. `DataParallel` makes replicas each call.
    is_capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    return is_capturing or original_code_only.get() or "_is_replica" in module.__dict__


def _ready(kind: type, module: Module, args: Any, kwargs: Any) -> "tuple[Plan, list[Any]] | None":
    try:
        call = Call(args, kwargs)
    except Refusal:
        return None
    if (plans := plans_of(module)) is None:
        plans = module.__dict__[PLANS] = Plans(module)
    if (found := plans.find(kind, module, call)) is None:
        return None
    plan, values = found
    if plan.compare and not plan.reason:
        plan.reason = plan.compare(module, call, values)
    return None if plan.reason else found


@outside_compile
def _fused(kind: type, module: Module, args: Any, kwargs: Any) -> Any:
    found = None if _must_yield(module) else _ready(kind, module, args, kwargs)
    return ABSENT if found is None else found[0].run(found[1])


def traced_run(original: type[Module]) -> Run:
    def run(module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not is_compiling() and (result := _fused(original, module, args, kwargs)) is not ABSENT:
            return result
        return original.forward(module, *args, **kwargs)

    # The compiler counts recompilations by code object.
    run.__code__ = run.__code__.replace()
    return run
