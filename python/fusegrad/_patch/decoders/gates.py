"""The faster `forward` of a feed-forward layer that multiplies an activation by another tensor."""

import functools
import operator
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import Module

from ..._core.dtypes import FLOATS
from ..._core.routing import PLAIN_TYPES, are_ordinary
from ..._core.torch_private import base_of, outside_compile
from ..._layers.interception import is_watched
from ..._layers.scripting import Run
from ..._layers.suitability import is_in_order
from ..._ops.gated import activate, gated
from ..assumptions import Assumptions
from ..readings import Reading, reading_by, recall_or_read
from ..refusal import require
from ..symbols import assume_own_method
from .steps import Program, Recorder, Step, Value, call_child

NO_GATE = "it multiplies no SiLU or GELU by another tensor"


def _suit_the_kernel(gate: Any, up: Any) -> bool:
    if type(gate) is not Tensor or type(up) not in PLAIN_TYPES or not are_ordinary(gate, up):
        return False
    if gate.shape != up.shape or gate.dtype != up.dtype or gate.dtype not in FLOATS:
        return False
    # PyTorch would then save neither of them, so the caller may overwrite them.
    if up.requires_grad and not gate.requires_grad and torch.is_grad_enabled():
        return False
    return (gate.is_cuda or gate.is_cpu) and is_in_order(gate) and is_in_order(up)


def _product(gate: Any, up: Any, activation: str, is_first: bool) -> Any:
    if _suit_the_kernel(gate, up):
        return gated(gate, up, activation)
    return activate(gate, activation) * up if is_first else up * activate(gate, activation)


def _copied_if_shared(gate: Any, *later: Any) -> Any:
    """Copies `gate` if it shares memory with any of `later`.

    Those are the arguments of children that now run before the activation, and may change them.
    """
    base = base_of(gate)
    is_shared = any(isinstance(each, Tensor) and base_of(each) is base for each in later)
    return gate.clone() if is_shared else gate


def _fuse(steps: list[Step], results: list[Value], returned: Value) -> int:
    """Rewrites each activation and its product in `steps` as one call. Returns their count."""
    count = 0
    for index, (step, active) in enumerate(zip(steps, results, strict=True)):
        if step.function is not activate or active is returned:
            continue
        uses = [at for at, each in enumerate(steps) for used in each.inputs() if used is active]
        if len(uses) != 1 or (product := steps[uses[0]]).function is not operator.mul:
            continue
        if len(product.inputs()) != 2:
            continue
        (gate, activation), is_first = step.args, product.args[0] is active
        between = [each for each in steps[index + 1 : uses[0]] if each.function is call_child]
        later = [value for each in between for value in each.inputs()]
        steps[index] = Step(_copied_if_shared, (gate, *later), {})
        steps[uses[0]] = Step(_product, (active, product.args[is_first], activation, is_first), {})
        count += 1
    return count


def read_gate(kind: type, module: Module) -> Reading[Program]:
    def read(assumptions: Assumptions) -> Program:
        recorder = Recorder(module, assumptions)
        returned: Any = recorder.run_forward(kind, recorder.values[1])
        require(type(returned) is Value, "it returns something other than one tensor")
        assume_own_method(assumptions, "__mul__")
        count = _fuse(recorder.steps, recorder.values[2:], returned)
        require(count, "; ".join([NO_GATE, *recorder.doubts[:1]]))
        return Program(recorder.steps, recorder.values, returned)

    return reading_by(read)


def gated_run(original: type[Module]) -> Run:
    """Calls the children as the class's own code does, with `gated` between them."""
    readings: list[Reading[Program]] = []

    @outside_compile
    def program_for(module: Module) -> Program | None:
        return recall_or_read(readings, module, functools.partial(read_gate, original, module))

    def run(module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        is_plain = not is_compiling() and len(args) == 1 and not kwargs and not is_watched(module)
        if is_plain and type(args[0]) is Tensor and (program := program_for(module)):
            return program(module, args[0])
        return original.forward(module, *args, **kwargs)

    return run
