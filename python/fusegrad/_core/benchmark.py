"""What an operator tells the benchmark: its cases, and how to compute them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from .dtypes import accumulation_dtype, dtype_name

Function = Callable[..., Tensor | tuple[Tensor, ...]]

# Dense 16-bit matrix products on an H100.
FLOPS_PER_SECOND = 790e12


@dataclass(frozen=True)
class Case:
    """One row of the table."""

    shape: tuple[int, ...]
    dtype: torch.dtype = torch.bfloat16
    variant: str = ""
    # Time forward plus backward on the host's clock even on a GPU, as the CPU always does.
    wall_time: bool = False
    # Also report the most GPU memory that a `wall_time` case holds at once, inputs included.
    with_memory: bool = False
    # Off to report only what it holds beyond them.
    counts_inputs: bool = True
    # Time what one more layer adds to a stack of them, under "backward" or "autograd.grad".
    per_layer: str = ""
    # Off for a case that only fusegrad has the memory for.
    with_peers: bool = True
    # Lets the peers' float32 products use TF32 on a GPU.
    tf32: bool = False
    # Takes too long for the brief run, the one without arguments on a CPU.
    slow: bool = False
    # How many device times the median is taken of.
    repeats: int = 20

    @property
    def sum_eps(self) -> float:
        return torch.finfo(accumulation_dtype(self.dtype)).eps

    @property
    def name(self) -> str:
        suffix = f"per layer, {self.per_layer}" if self.per_layer else ""
        return " ".join(filter(None, [*self.words(), suffix]))

    def words(self) -> list[str]:
        return ["x".join(map(str, self.shape)), dtype_name(self.dtype), self.variant]

    def leaf(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=self.dtype, requires_grad=True)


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
    # Others that are timed where they can run, by their name in `--peers`.
    peers: Mapping[str, Function] = field(default_factory=dict)
    dropout: Dropout | None = None
    # For results that cancel to nearly nothing, where a relative error means nothing.
    absolute_tolerance: float = 0.0
    # Stands in for `formula` in the check, where that would need too much memory in float64.
    definition: Function | None = None
    # The same on other inputs, such as padded ones, for `formula` and for its own `peers`.
    of_peers: "Problem | None" = None

    @property
    def work(self) -> dict[str, Work]:
        """The work of each direction that is timed."""
        directions = {"forward": self.forward, "backward": self.backward}
        return {name: work for name, work in directions.items() if work is not None}

    @property
    def leaves(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in self.inputs.items() if tensor.requires_grad}


@dataclass(frozen=True)
class Benchmark:
    name: str
    # Makes its tensors on the default device.
    make: Callable[[Case], Problem]
    gpu_cases: tuple[Case, ...]
    cpu_cases: tuple[Case, ...]
    # What the sizes of a `--shape` mean, and the variants that such a shape is timed in.
    sizes: tuple[str, ...] = ("ROWS", "WIDTH")
    variants: tuple[str, ...] = ("",)
    # By device type, the shapes of a `--sweep` along their second size, in place of widths.
    sweep: Mapping[str, list[tuple[int, ...]]] = field(default_factory=dict)
    # It takes a `--shape` or a `--sweep` that names no operator.
    is_norm: bool = False
    # Left out of a run that names no operator.
    by_name_only: bool = False

    def build(self, case: Case, device: torch.device) -> Problem:
        with device:
            return self.make(case)


# So small that all of its time is the host's.
HOST_CASE = Case((2, 16), torch.float32, per_layer="backward", slow=True)


def cancellation_in_rows(width: int) -> float:
    """An `absolute_tolerance`: the gradient of a very narrow row's norm is nearly zero."""
    return 1e-3 if width < 4 else 0.0
