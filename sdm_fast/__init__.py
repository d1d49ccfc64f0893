"""Open-set semi-supervised learning on fused kernels."""

import importlib
import pkgutil
from typing import TYPE_CHECKING

from sdm_fast.errors import InputError

# In a checkout this directory shadows the installed package, which contains the compiled extension.
__path__ = pkgutil.extend_path(__path__, __name__)
__version__ = "0.4.0"

if TYPE_CHECKING:
    from sdm_fast.engine.fitting import fit as fit
    from sdm_fast.openset.classifier import OpenSetClassifier as OpenSetClassifier
    from sdm_fast.ops.matrix import matrix_log as matrix_log
    from sdm_fast.ops.matrix import mcr_loss as mcr_loss
    from sdm_fast.ops.transport import SolverInfo as SolverInfo
    from sdm_fast.ops.transport import dsa_scores as dsa_scores
    from sdm_fast.ops.transport import pot_scores as pot_scores
    from sdm_fast.ops.transport import transport_plan as transport_plan
    from sdm_fast.pipeline.embedding import embed as embed
    from sdm_fast.pipeline.predictor import Predictor as Predictor
    from sdm_fast.review.session import ReviewSession as ReviewSession


class ConvergenceWarning(RuntimeWarning):
    """A solver reached ``max_iter`` before its tolerance."""


# These are imported on first access, so that `--help` does not import torch and the ops do not import the trainer.
_MODULES_BY_NAME = {
    "OpenSetClassifier": "openset.classifier",
    "Predictor": "pipeline.predictor",
    "ReviewSession": "review.session",
    "SolverInfo": "ops.transport",
    "dsa_scores": "ops.transport",
    "embed": "pipeline.embedding",
    "fit": "engine.fitting",
    "matrix_log": "ops.matrix",
    "mcr_loss": "ops.matrix",
    "pot_scores": "ops.transport",
    "transport_plan": "ops.transport",
}
__all__ = ["ConvergenceWarning", "InputError", *_MODULES_BY_NAME]


def __getattr__(name: str) -> object:
    if name in ("nn", "reference"):
        return importlib.import_module(f"{__name__}.{name}")
    if name not in _MODULES_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = importlib.import_module(f"{__name__}.{_MODULES_BY_NAME[name]}")
    globals()[name] = getattr(module, name)
    return globals()[name]
