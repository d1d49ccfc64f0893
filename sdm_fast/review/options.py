"""The options that select a session's features."""

from dataclasses import dataclass
from pathlib import Path

from sdm_fast.errors import InputError


@dataclass(frozen=True)
class BackboneOptions:
    """The arguments of ``ReviewSession`` that have these names."""

    model: Path | None = None
    arch: str | None = None
    weights: Path | None = None
    image_size: int | None = None
    bit_depth: int | None = None
    device: str = "auto"
    precision: str = "auto"

    def __post_init__(self) -> None:
        if self.model and (self.arch or self.weights or self.image_size):
            raise InputError(
                "a saved model has its own backbone, so --model excludes --arch, --weights and --image-size"
            )
