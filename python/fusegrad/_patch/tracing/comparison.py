"""Runs a route that cannot be read, such as Triton's, beside the graph that is to replace it."""

import contextlib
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
from .plan import Plan
from .reach import Reach
from .suspects import LAYER
from .torch_private import unobserved
from .trace import Trace

# A dict, a key of it, and the value to put there for a while.
Swap = tuple[dict[Any, Any], Any, Any]
_Route = Callable[[Call], Any]

# The share of a tensor's norm by which the two routes of one layer may differ.
_ROUNDING = {torch.bfloat16: 3e-2, torch.float16: 5e-3, torch.float32: 2e-4, torch.float64: 1e-8}
# Triton multiplies float32 in TF32 unless told otherwise.
_TF32_ROUNDING = 5e-3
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


def _leaf(tensor: Tensor, scale: float | None, is_argument: bool) -> Tensor:
    """With a `scale`, an argument is random, and a parameter is moved off its ones or zeros."""
    values = tensor.detach()
    if scale is not None and (is_argument or type(tensor) is Parameter):
        noise = torch.randn_like(values)
        noise = scale * noise if is_argument else values + 0.25 * noise * (values.dim() < 2)
        values = torch.empty_strided(
            values.shape, values.stride(), dtype=values.dtype, device=values.device
        )
        values.copy_(noise)
    if type(tensor) is Parameter:
        return Parameter(values, tensor.requires_grad)
    return values.requires_grad_(tensor.requires_grad)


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

        for scale in (None, *_HARSH_SCALES):
            with self._on_leaves(call, scale) as (changed, leaves):
                with swapped(self._dropouts):
                    steps = [
                        self._step(each, changed, leaves) for each in (theirs, ours(self._calm))
                    ]
                self._require_close(steps[0], steps[1], on_real_inputs=scale is None)
                if self._dropouts and scale == _HARSH_SCALES[0]:
                    self._require_same_noise(theirs, ours(self._plan), changed, steps[0][0])

    @contextlib.contextmanager
    def _on_leaves(self, call: Call, scale: float | None) -> Iterator[tuple[Call, list[Tensor]]]:
        """No hook of a real tensor fires, and no gradient reaches one."""
        own = self._places.tensors()
        leaves = {
            id(tensor): _leaf(tensor, scale, is_argument)
            for tensors, is_argument in ((own, False), (call.tensors, True))
            for tensor in tensors
            if tensor.is_floating_point()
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
        return [each.detach() for each in (*results, *gradients)]

    def _require_close(
        self, theirs: list[Tensor], ours: list[Tensor], on_real_inputs: bool
    ) -> None:
        kinds = [[(each.shape, each.dtype) for each in step] for step in (theirs, ours)]
        require(kinds[0] == kinds[1], f"{_DIFFERENT}: their shapes or dtypes differ")
        device = theirs[0].device.type
        dtypes = [each.dtype for each in theirs]
        dtypes += [torch.get_autocast_dtype(device)] * torch.is_autocast_enabled(device)
        rounding = max(_ROUNDING[dtype] for dtype in dtypes)
        if device == "cuda" and torch.float32 in dtypes:
            rounding = max(rounding, _TF32_ROUNDING)
        layers = sum(each.operator == LAYER and not each.reason for each in self._plan.findings)
        for a, b in zip(theirs, ours, strict=True):
            size, error = _norm(b), _norm(a - b)
            # A step that has overflowed shows nothing, and a loss scaler expects some to.
            if math.isfinite(_norm(a)) or (math.isfinite(size) and not on_real_inputs):
                share = f"by {error / max(size, 1e-30):.2g} of a tensor of shape {list(a.shape)}"
                require(
                    error <= size * rounding * layers**0.5, f"{_DIFFERENT}: they differ {share}"
                )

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
