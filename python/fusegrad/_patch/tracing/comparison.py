"""Runs a route that cannot be read, such as Triton's, beside the graph that is to replace it."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from ..._graph.spellings import dropout_at
from ..refusal import Refusal, require
from .calls import Call, mapped, original_code_only
from .guards import Guards
from .inputs import holds_bits, may_be_a_mask
from .plan import Plan
from .reach import Reach
from .torch_private import unobserved
from .trace import Trace

# A dict, a key of it, and the value to put there for a while.
Swap = tuple[dict[Any, Any], Any, Any]
_Route = Callable[[Call], Any]
# Takes a tensor, and whether it is an argument.
_Change = Callable[[Tensor, bool], Tensor]

# The relative error of one step. The wide dtypes' covers the order of sums and quick exponentials.
_ROUNDING = {
    torch.bfloat16: 2**-8,
    torch.float16: 2**-11,
    torch.float32: 2**-17,
    torch.float64: 2**-34,
}
# Triton multiplies float32 in TF32, and truncates to that, unless told otherwise.
_TF32_ROUNDING = 2**-9
# The routes may differ by so many such errors, and by so many times what those do to a result.
_STEPS, _SPREAD = 2, 2
# Tiny inputs show an `eps`, and are not drowned in the residual. Large ones show a clamp.
_HARSH_SCALES = (1e-3, 8.0)
_DROPOUT_VALUES, _DROPOUT_DRAWS = 2**15, 32
_DIFFERENT = "the route that it runs does not give what its PyTorch route gives"


@contextlib.contextmanager
def swapped(swaps: Sequence[Swap]) -> Iterator[None]:
    before = [(holder, key, holder[key]) for holder, key, _ in swaps]
    try:
        for holder, key, value in swaps:
            holder[key] = value
        yield
    finally:
        for holder, key, value in before:
            holder[key] = value


def dropout_settings(trace: Trace) -> list[Swap]:
    """What turns its dropout off."""
    ratios = {found[1] for node in trace.recorder.graph.nodes if (found := dropout_at(node))} - {0}
    settings = (each for each in trace.sandbox.settings if type(each.value) is float)
    own = (each for each in settings if each.value in ratios and each.name in vars(each.module))
    return [(vars(each.module), each.name, 0.0) for each in own]


def _floats(result: Any) -> list[Tensor]:
    found: list[Any] = []
    mapped(found.append, result)
    return [each for each in found if isinstance(each, Tensor) and each.is_floating_point()]


def _unchanged(tensor: Tensor, _: bool) -> Tensor:
    return tensor


def _harsh(scale: float, tensor: Tensor, is_argument: bool) -> Tensor:
    """An argument is random, and a parameter is moved off the ones or zeros that it starts with."""
    if is_argument:
        return scale * torch.randn_like(tensor)
    is_vector = type(tensor) is Parameter and tensor.dim() < 2
    return tensor + 0.25 * torch.randn_like(tensor) if is_vector else tensor


def _jittered(rounding: float, tensor: Tensor, is_argument: bool) -> Tensor:
    may_vary = is_argument or type(tensor) is Parameter
    return tensor + rounding * tensor * torch.randn_like(tensor) if may_vary else tensor


def _leaf(tensor: Tensor, values: Tensor) -> Tensor:
    """A leaf that holds `values`, with the class and strides that a plan saw in `tensor`."""
    leaf = tensor.detach()
    if values is not tensor:
        leaf = leaf.new_empty_strided(tensor.shape, tensor.stride()).copy_(values.detach())
    if type(tensor) is Parameter:
        return Parameter(leaf, tensor.requires_grad)
    return leaf.requires_grad_(tensor.requires_grad)


def _rounding(call: Call) -> float:
    floats = [each for each in call.tensors if each.is_floating_point()]
    found = [_ROUNDING[each.dtype] for each in floats]
    for each in floats:
        if torch.is_autocast_enabled(each.device.type):
            found.append(_ROUNDING[torch.get_autocast_dtype(each.device.type)])
        if each.is_cuda and each.dtype == torch.float32:
            found.append(_TF32_ROUNDING)
    return max(found)


def _norm(tensor: Tensor) -> float:
    return float(
        torch.linalg.vector_norm(tensor, dtype=torch.promote_types(tensor.dtype, torch.float32))
    )


class Comparison:
    """`calm` is `plan` with the `dropouts` turned off. `places` has the module's own tensors.

    It compares again when code or settings that the module can reach have changed, and when a
    size passes all those seen so far, since a kernel may take another path from some length on.
    """

    def __init__(
        self, kind: type, plan: Plan, calm: Plan, dropouts: list[Swap], places: Guards
    ) -> None:
        self._kind, self._plan, self._calm = kind, plan, calm
        self._dropouts, self._places = dropouts, places
        self._reached: Guards | None = None
        self._least: list[int] = []
        self._most: list[int] = []

    def __call__(self, module: Module, call: Call, values: list[Any]) -> str | None:
        sizes = values[self._plan.tensor_count :][: self._plan.number_count]
        least, most = (
            list(map(f, sizes, each or sizes))
            for f, each in ((min, self._least), (max, self._most))
        )
        if (least, most) == (self._least, self._most) and self._reached and self._reached.hold():
            return None
        devices = {each.device for each in call.tensors if each.is_cuda}
        try:
            with unobserved(), torch.random.fork_rng(devices):
                self._compare(module, call)
        except Refusal as refusal:
            return str(refusal)
        except Exception as error:  # The call itself will show whether the fault is the model's.
            return f"comparing its two routes raised {error!r}"
        self._least, self._most, self._reached = least, most, Guards()
        reach = Reach(self._reached)
        for each in module.modules():
            reach.module(each)
        return None

    def _compare(self, module: Module, call: Call) -> None:
        def theirs(call: Call) -> Any:
            token = original_code_only.set(True)
            try:
                return self._kind.forward(module, *call.arguments[0], **call.arguments[1])  # type: ignore[attr-defined]
            finally:
                original_code_only.reset(token)

        def ours(plan: Plan) -> _Route:
            def route(call: Call) -> Any:
                values = plan.values_for(call)
                assert values is not None
                return plan.run(values)

            return route

        calm, rounding = ours(self._calm), _rounding(call)
        changes: list[_Change] = [_unchanged]
        changes += [functools.partial(_harsh, scale) for scale in _HARSH_SCALES]
        for change in changes:
            with self._on_leaves(call, change) as (changed, leaves):
                with swapped(self._dropouts):
                    steps = [self._step(route, changed, leaves) for route in (theirs, calm)]
                    with self._on_leaves(changed, functools.partial(_jittered, rounding)) as near:
                        steps.append(self._step(calm, *near))
                self._require_close(steps, rounding, on_real_inputs=change is _unchanged)
                if self._dropouts and change is changes[1]:
                    self._require_same_noise(theirs, ours(self._plan), changed, steps[0][0])

    @contextlib.contextmanager
    def _on_leaves(self, call: Call, change: _Change) -> Iterator[tuple[Call, list[Tensor]]]:
        """No hook of a real tensor fires, and no gradient reaches one."""
        own = self._places.tensors()
        leaves = {
            id(tensor): _leaf(tensor, change(tensor, is_argument))
            for tensors, is_argument in ((own, False), (call.tensors, True))
            for tensor in tensors
            if tensor.is_floating_point() and not (may_be_a_mask(tensor) and holds_bits(tensor))
        }
        tensors = [leaves.get(id(each), each) for each in call.tensors]
        places = zip(self._places.holders, self._places.names, own, strict=True)
        with swapped([(holder, key, leaves.get(id(each), each)) for holder, key, each in places]):
            changed = Call(*call.with_values(tensors.__getitem__, call.integers.__getitem__))
            yield changed, [each for each in leaves.values() if each.requires_grad]

    def _step(self, route: _Route, call: Call, leaves: list[Tensor]) -> list[Tensor]:
        """The results, and then the gradients."""
        results = _floats(route(call))
        trained = [each for each in results if each.requires_grad]
        gradients: Sequence[Tensor] = ()
        if trained:
            generator = torch.Generator(trained[0].device).manual_seed(0)
            incoming = [torch.empty_like(each).normal_(generator=generator) for each in trained]
            gradients = torch.autograd.grad(trained, leaves, incoming, materialize_grads=True)
        return [each.detach().to_dense() for each in (*results, *gradients)]

    def _require_close(
        self, steps: list[list[Tensor]], rounding: float, on_real_inputs: bool
    ) -> None:
        """The steps are theirs, ours, and ours on inputs that differ by a rounding."""
        kinds = [[(each.shape, each.dtype) for each in step] for step in steps]
        require(kinds[0] == kinds[1], f"{_DIFFERENT}: their shapes or dtypes differ")
        for theirs, ours, near in zip(*steps, strict=True):
            size, error = _norm(ours), _norm(theirs - ours)
            # A step that has overflowed shows nothing, and a loss scaler expects some to.
            if math.isfinite(_norm(theirs)) or (math.isfinite(size) and not on_real_inputs):
                allowed = _STEPS * rounding * size + _SPREAD * _norm(near - ours)
                # Of a few sums, both may be small by chance.
                allowed *= 1 + 8 / max(ours.numel(), 1)
                share = f"by {error / max(size, 1e-30):.2g} of a tensor of shape {list(ours.shape)}"
                require(error <= allowed, f"{_DIFFERENT}: they differ {share}")

    def _require_same_noise(self, theirs: _Route, ours: _Route, call: Call, calm: Tensor) -> None:
        """The masks differ, so it compares how far and which way dropout moves a result."""
        draws = min(math.ceil(_DROPOUT_VALUES / max(calm.numel(), 1)), _DROPOUT_DRAWS)
        calm = calm.float()
        their_noise, our_noise = (
            torch.stack([_floats(route(call))[0].detach() - calm for _ in range(draws)])
            for route in (theirs, ours)
        )
        sizes, slack = (_norm(their_noise), _norm(our_noise)), 6 / max(our_noise.numel(), 1) ** 0.5
        along = ((their_noise - our_noise) * calm).sum(-1)
        is_as_large = abs(sizes[0] - sizes[1]) <= (0.05 + slack) * max(sizes)
        # Rounding alone may give so much, in a large batch.
        drift = 6 * _norm(along) + 0.01 * draws * _norm(calm) ** 2
        require(
            is_as_large and abs(float(along.sum())) <= drift, f"{_DIFFERENT}: their dropout differs"
        )
