"""What a run is configured by. The defaults suit a minute on a small CPU."""

from dataclasses import dataclass, field

# Meta's model has room for a target and ten outputs after the history. They never hold an input,
# but attention is divided by the whole number of positions.
SPARE_POSITIONS = 11


@dataclass(frozen=True)
class ModelConfig:
    length: int = 50
    width: int = 64
    layers: int = 2
    heads: int = 2
    dropout: float = 0.2

    @property
    def positions(self) -> int:
        return self.length + SPARE_POSITIONS

    @property
    def head_size(self) -> int:
        return self.width // self.heads


@dataclass(frozen=True)
class TrainConfig:
    """Training ends at `steps`, `epochs` or `seconds`, whichever comes first. None is no limit."""

    model: ModelConfig = field(default_factory=ModelConfig)
    ops: str = "fusegrad"
    device: str = "cpu"
    steps: int | None = 500
    epochs: int | None = None
    seconds: float | None = None
    seed: int = 0
    batch: int = 32
    history: str = "whole"
    negatives: int = 32
    # Much higher, and training amplifies rounding until two implementations drift apart.
    learning_rate: float = 1e-3
    optimiser: str = "adam"
    bfloat16: bool = False
    compile: bool = False
    backend: str = "inductor"

    @property
    def sparse(self) -> bool:
        """Whether the items' table gets a sparse gradient."""
        return self.optimiser != "adam"

    @property
    def implementations(self) -> tuple[str, ...]:
        return ("torch", "fusegrad") if self.ops == "both" else (self.ops,)
