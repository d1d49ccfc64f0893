"""Open-set classification on feature arrays: k-NN graph, label propagation, calibration and active learning.

``OpenSetClassifier`` is in ``sdm_fast.openset.classifier``, so that importing this package does not load scikit-learn.
"""

from sdm_fast.openset.active_learning import ReviewItems, build_review
from sdm_fast.openset.config import HeadConfig
from sdm_fast.openset.estimation import Estimate
from sdm_fast.openset.fit_result import FitResult, OutOfFoldPredictions
from sdm_fast.openset.fitting import fit_open_set_head
from sdm_fast.openset.head import OpenSetHead, OpenSetPredictions, predict_batches
from sdm_fast.openset.query_selection import Query, QuerySelector

__all__ = [
    "Estimate",
    "FitResult",
    "HeadConfig",
    "OpenSetHead",
    "OpenSetPredictions",
    "OutOfFoldPredictions",
    "Query",
    "QuerySelector",
    "ReviewItems",
    "build_review",
    "fit_open_set_head",
    "predict_batches",
]
