"""The module of a whole HSTU layer."""

import functools
from collections.abc import Callable
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import Parameter, init
from typing_extensions import Self

from .._core.checks import Check
from .._ops.attention.edges import time_edges
from .._ops.hstu_layer import Layer
from .torch_private import without_dispatch_modes

_check = Check("HSTULayer")
_TIME_BUCKETS, _LARGEST_HEAD, _DEVIATION = 129, 256, 0.02
# In the order of `Layer`'s arguments.
_PARAMETERS = (
    *("in_weight", "out_weight", "in_bias", "out_bias"),
    *("in_norm_weight", "in_norm_bias", "out_norm_weight", "out_norm_bias"),
    *("position_bias", "time_bias"),
)
_registered = itemgetter(*_PARAMETERS)
_SHOWN_IF_SET = ("dropout_ratio", "recompute", "concat", "per_head_norm", "window", "context")


@functools.cache
def _bucket_edges() -> tuple[int, ...]:
    """Always from the CPU's logarithm, so that a gap has one bucket on every device."""

    def bucket_of(gaps: Tensor) -> Tensor:
        return (gaps.clamp(min=1).float().log() / 0.301).long()

    with without_dispatch_modes():
        return tuple(time_edges(bucket_of, _TIME_BUCKETS - 1, device="cpu").tolist())


def _count(name: str, given: Any, least: int = 1, most: int | None = None) -> int:
    count = _check.integer(name, given)
    if isinstance(given, bool) or count < least or (most is not None and count > most):
        expected = f"at least {least}" if most is None else f"from {least} to {most}"
        raise _check.error(f"{name} must be {expected}, but is {given}")
    return count


def _flag(name: str, given: Any, default: bool | None = None) -> bool:
    if not isinstance(flag := default if given is None else given, bool):
        raise _check.error(f"{name} must be a bool, but is {type(given).__name__}")
    return flag


class HSTULayer(torch.nn.Module):
    """`fusegrad.hstu_layer` with its parameters, which have the names of its arguments.

    Call it as `layer(x, offsets, times=None, query_times=None, targets=None)`, with the last three
    by keyword. `value_size` is the size of a head of `u` and `v`, if that is not `head_size`.

    A "research" layer has norms without parameters, a bias on its output, and both tables of
    relative bias. A "production" layer has norms with parameters, and a bias on its projection.
    `concat`, `alpha`, `position_bias` and `time_bias` default to what the style has. The weights
    start Xavier uniform, except that a research layer's `in_weight` and the tables start normal
    with a deviation of 0.02.

    The time table has 129 buckets, `trunc(ln(max(gap, 1)) / 0.301)` as the CPU rounds that in
    float32. For other buckets, call `hstu_layer`. A call without `times` leaves the table out. If
    no call will have them, pass `time_bias=False`, since DDP refuses an unused parameter.

    Shapes: `x` and the result are `[T, width]`, `offsets` is `[B + 1]`, `times` and `query_times`
    are `[T]`, and `targets` is `[B]`. No sequence may be longer than `max_length`.

    >>> layer = fusegrad.nn.HSTULayer(16, heads=2, head_size=8, max_length=4)
    >>> layer(torch.randn(5, 16), torch.tensor([0, 1, 5]), times=torch.arange(5)).shape
    torch.Size([5, 16])
    """

    in_weight: Tensor
    out_weight: Tensor
    in_bias: Tensor | None
    out_bias: Tensor | None
    in_norm_weight: Tensor | None
    in_norm_bias: Tensor | None
    out_norm_weight: Tensor | None
    out_norm_bias: Tensor | None
    position_bias: Tensor | None
    time_bias: Tensor | None

    def __init__(
        self,
        width: int,
        heads: int,
        head_size: int,
        max_length: int,
        *,
        value_size: int | None = None,
        style: str = "research",
        dropout_ratio: float = 0.0,
        recompute: bool = False,
        concat: bool | None = None,
        per_head_norm: bool = False,
        eps: float = 1e-6,
        alpha: float | None = None,
        causal: bool = True,
        window: int = 0,
        context: int = 0,
        position_bias: bool | None = None,
        time_bias: bool | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if style not in ("research", "production"):
            raise _check.error(f"style must be 'research' or 'production', but is {style!r}")
        self.style, production = style, style == "production"
        self.width, self.heads = _count("width", width), _count("heads", heads)
        self.head_size = _count("head_size", head_size, most=_LARGEST_HEAD)
        value_size = head_size if value_size is None else value_size
        self.value_size = _count("value_size", value_size, most=_LARGEST_HEAD)
        self.max_length = _count("max_length", max_length)
        self.window, self.context = _count("window", window, 0), _count("context", context, 0)
        self.recompute, self.causal = _flag("recompute", recompute), _flag("causal", causal)
        self.concat = _flag("concat", concat, production)
        self.per_head_norm = _flag("per_head_norm", per_head_norm)
        if alpha is None:
            alpha = self.head_size**-0.5 if production else 1.0
        for name, number in (("dropout_ratio", dropout_ratio), ("eps", eps), ("alpha", alpha)):
            _check.number(name, number)
        _check.dropout_ratio(dropout_ratio)
        _check.eps(eps)
        self.dropout_ratio, self.eps, self.alpha = float(dropout_ratio), float(eps), float(alpha)

        shapes = self._shapes()
        if _flag("position_bias", position_bias, not production):
            shapes["position_bias"] = [2 * self.max_length - 1]
        if _flag("time_bias", time_bias, not production):
            shapes["time_bias"] = [_TIME_BUCKETS]
        for name in _PARAMETERS:
            self.register_parameter(name, None)
        for name, shape in shapes.items():
            setattr(self, name, Parameter(torch.empty(shape, device=device, dtype=dtype)))
        # No buffer: `to_empty` would lose its values, and DDP would send it at every step.
        self._edges = _bucket_edges() if "time_bias" in shapes else ()
        self.time_edges = self._edges_on(self.in_weight.device)
        self.reset_parameters()

    def _shapes(self) -> dict[str, list[int]]:
        values = self.heads * self.value_size
        projected = 2 * (values + self.heads * self.head_size)
        gated = 3 * values if self.concat else values
        shapes = {"in_weight": [self.width, projected], "out_weight": [gated, self.width]}
        if self.style == "research":
            return shapes | {"out_bias": [self.width]}
        normed = self.heads if self.per_head_norm else values
        shapes |= {"in_norm_weight": [self.width], "in_norm_bias": [self.width]}
        shapes |= {"out_norm_weight": [normed], "out_norm_bias": [normed]}
        return shapes | {"in_bias": [projected]}

    def reset_parameters(self) -> None:
        if self.style == "research":
            init.normal_(self.in_weight, std=_DEVIATION)
        else:
            init.xavier_uniform_(self.in_weight)
        init.xavier_uniform_(self.out_weight)
        if self.out_bias is not None:
            bound = self.out_weight.shape[0] ** -0.5
            init.uniform_(self.out_bias, -bound, bound)
        for table in (self.position_bias, self.time_bias):
            if table is not None:
                init.normal_(table, std=_DEVIATION)
        gains = self.in_norm_weight, self.out_norm_weight
        shifts = self.in_bias, self.in_norm_bias, self.out_norm_bias
        for value, parameters in ((1.0, gains), (0.0, shifts)):
            for parameter in parameters:
                if parameter is not None:
                    init.constant_(parameter, value)

    def _edges_on(self, device: torch.device) -> Tensor:
        # A later call may have to save them for backward.
        with torch.inference_mode(False):
            return torch.tensor(self._edges, dtype=torch.int64, device=device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        # Otherwise they stay where they are, since a CUDA graph may hold their address.
        if (device := next(self.parameters(), self.time_edges).device) != self.time_edges.device:
            self.time_edges = self._edges_on(device)
        return self

    def _edges_beside(self, x: Tensor) -> Tensor:
        """FSDP and `load_state_dict(assign=True)` move parameters without telling the module."""
        if is_compiling() or type(x) is not Tensor:
            return x.new_tensor(self._edges, dtype=torch.int64)
        self.time_edges = self._edges_on(x.device)
        return self.time_edges

    def _current_parameters(self) -> Any:
        """A parametrization or a wrapper may have put an attribute in the place of one."""
        if not is_compiling():
            try:
                return _registered(self._parameters)  # Ten times as quick as the attributes.
            except KeyError:
                pass
        return [getattr(self, name) for name in _PARAMETERS]

    def forward(
        self,
        x: Tensor,
        offsets: Tensor,
        *,
        times: Tensor | None = None,
        query_times: Tensor | None = None,
        targets: Tensor | None = None,
    ) -> Tensor:
        _check.tensor("x", x)
        if x.dim() != 2 or x.shape[1] != self.width:
            raise _check.error(f"x must have shape [rows, {self.width}], but has {list(x.shape)}")
        *parameters, time_bias = self._current_parameters()
        if times is None:
            if query_times is not None:
                raise _check.error("times must be given with query_times, but is None")
            time_bias = edges = None
        elif time_bias is None:
            raise _check.error("times must be None, since the layer has no time_bias")
        elif (edges := self.time_edges).device != x.device:
            edges = self._edges_beside(x)
        arguments: Any = (
            *(x, *parameters, time_bias, offsets, targets, None, edges, times, query_times),
            *(self.max_length, self.heads, self.head_size, self.style == "production"),
            *(self.concat, self.per_head_norm, self.eps, self.alpha, None, self.causal),
            *(self.window, self.context, self.dropout_ratio if self.training else 0.0),
            *(self.recompute, True, None, None),
        )
        return Layer(*arguments).apply()[0]

    def extra_repr(self) -> str:
        names = ["heads", "head_size", "max_length", "value_size", "style"]
        names += [name for name in _SHOWN_IF_SET if getattr(self, name)]
        names += [] if self.causal else ["causal"]
        return ", ".join([str(self.width), *(f"{name}={getattr(self, name)!r}" for name in names)])


# Saved models name it by its public home.
HSTULayer.__module__ = "fusegrad.nn"
