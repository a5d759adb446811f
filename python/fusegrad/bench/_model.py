"""What an operator tells the benchmark: its cases, their targets and how to compute them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from .._ops.checks import accumulation_dtype, dtype_name

Function = Callable[..., Tensor | tuple[Tensor, ...]]

# Dense 16-bit matrix products on an H100, the device that the targets are stated for.
FLOPS_PER_SECOND = 790e12


@dataclass(frozen=True)
class Percent:
    """A target: floor / time, in percent."""

    forward: float | None = None
    backward: float | None = None


@dataclass(frozen=True)
class Speedup:
    """A target: `ratio` times as fast as the best of `peers` and the case's recorded figures."""

    ratio: float
    peers: tuple[str, ...] = ("eager", "compile")
    # The only phase that is judged, if not all are.
    phase: str | None = None


@dataclass(frozen=True)
class Near:
    """A target: at most `points` percentage points under another case of the same operator."""

    case: str
    points: float


@dataclass(frozen=True)
class Growth:
    """A target: at most `factor` times the time and memory of another case of the same operator."""

    case: str
    factor: float


@dataclass(frozen=True)
class Case:
    """One row of the table."""

    shape: tuple[int, ...]
    target: Percent | Speedup | Near | Growth | None = None
    dtype: torch.dtype = torch.bfloat16
    variant: str = ""
    # Time forward plus backward on the host's clock even on a GPU, as the CPU always does.
    wall_time: bool = False
    # Microseconds on an H100, by peer and phase, of peers that cannot be installed.
    recorded: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    # A target for the most GPU memory that a `wall_time` case holds at once, inputs included.
    most_bytes: float | None = None
    # Off for a case that only fusegrad has the memory for.
    with_peers: bool = True
    # Lets the peers' float32 products use TF32 on a GPU.
    tf32: bool = False
    # Takes too long for the brief run, the one without arguments on a CPU.
    slow: bool = False
    # How many device times the median is taken of.
    repeats: int = 20

    @property
    def dtype_name(self) -> str:
        return dtype_name(self.dtype)

    @property
    def name(self) -> str:
        return f"{'x'.join(map(str, self.shape))} {self.dtype_name} {self.variant}".rstrip()

    def by_the_wall_clock(self) -> "Case":
        """Without its target and recorded figures, which may be of the device's time."""
        return replace(self, wall_time=True, target=None, recorded={})


class Work(NamedTuple):
    """The least a pass must do: read each full-size input once and write each output once."""

    bytes: int
    flops: int = 0

    def floor_us(self, copy_rate: float) -> float:
        return 1e6 * max(self.bytes / copy_rate, self.flops / FLOPS_PER_SECOND)


@dataclass(frozen=True)
class Dropout:
    """How to replay fusegrad's dropout: `kept(seed)` is true where that seed keeps an element."""

    ratio: float
    kept: Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Problem:
    """A case's tensors, and the functions that take them positionally, in order.

    `formula` is plain PyTorch: the eager peer, the compiled peer and, on float64 inputs, the
    definition. With `dropout`, `fusegrad` must also accept `seed=` and `formula` must accept
    `dropout=`, a function to apply in place of PyTorch's.
    """

    inputs: Mapping[str, Tensor]
    # The inputs that, like every output, can be cut along dimension 0 into independent parts.
    # With none, the check takes the problem whole.
    row_inputs: tuple[str, ...]
    fusegrad: Function
    formula: Function
    # None for a direction that is not timed.
    forward: Work | None
    backward: Work | None
    liger: Function | None = None
    dropout: Dropout | None = None
    # For results that cancel to nearly nothing, where a relative error means nothing.
    absolute_tolerance: float = 0.0
    # Stands in for `formula` in the check, where that would need too much memory in float64.
    definition: Function | None = None
    # A peer that is shown but counts for no target, since its results may have any layout.
    einsum: Function | None = None

    @property
    def work(self) -> dict[str, Work]:
        """By direction, for those that are timed."""
        directions = {"forward": self.forward, "backward": self.backward}
        return {name: work for name, work in directions.items() if work is not None}

    @property
    def leaves(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in self.inputs.items() if tensor.requires_grad}


@dataclass(frozen=True)
class Operator:
    name: str
    build: Callable[[Case, torch.device], Problem]
    gpu_cases: tuple[Case, ...]
    cpu_cases: tuple[Case, ...]
    # What the sizes of a `--shape` mean, and the variants that such a shape is timed in.
    sizes: tuple[str, ...] = ("ROWS", "WIDTH")
    variants: tuple[str, ...] = ("",)
    # Left out of a run that names no operator.
    by_name_only: bool = False


def random_leaf(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.randn(shape, dtype=dtype, device=device, requires_grad=True)


def sum_eps(dtype: torch.dtype) -> float:
    return torch.finfo(accumulation_dtype(dtype)).eps


def cancellation_in_rows(width: int) -> float:
    """An `absolute_tolerance`: the gradient of a very narrow row's norm is nearly zero."""
    return 1e-3 if width < 4 else 0.0


def as_tuple(outputs: Tensor | tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return (outputs,) if isinstance(outputs, Tensor) else outputs
