"""The schemas of the JSON request bodies."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

import pydantic

from sdm_fast.report.views import Order

ViewKind = Literal[
    "all", "class", "outliers", "uncertain", "groups", "group", "labeled", "errors", "rejected", "burst", "directory",
    "similar", "text",
]  # fmt: skip
MAX_PAGE_SIZE = 500


@dataclass(frozen=True)
class NoArguments:
    pass


@dataclass(frozen=True)
class OpenView:
    kind: ViewKind
    value: str = ""  # a class, a search text, or the index of an image or a directory
    order: Order = "name"


@dataclass(frozen=True)
class GetTiles:
    view: int
    start: pydantic.NonNegativeInt
    count: Annotated[int, pydantic.Field(ge=0, le=MAX_PAGE_SIZE)]


@dataclass(frozen=True)
class GetSuggestions:
    count: Annotated[int, pydantic.Field(ge=1, le=100)]
    skipped: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class SetLabels:
    labels: list[tuple[int, str | None]]  # pairs of image index and label
    view: int | None = None  # If set, an image that represents a burst in this view stands for all of it.
    is_group: bool = False  # whether this is one answer to a suggested cluster
    confirm: bool = False


@dataclass(frozen=True)
class JudgePrediction:
    image: int
    predicted_class: str
    label: str | None


@dataclass(frozen=True)
class RenameClass:
    old_name: str
    new_name: str


@dataclass(frozen=True)
class UndoChange:
    change: int


@dataclass(frozen=True)
class SetKeep:
    keep: float | None


@dataclass(frozen=True)
class ExportResult:
    kind: Literal["sort", "model", "table", "report"]
    path: Annotated[str, pydantic.Field(min_length=1, pattern=r"^[^\x00]*$")]
    mode: Literal["copy", "hardlinks", "symlinks"] = "copy"
