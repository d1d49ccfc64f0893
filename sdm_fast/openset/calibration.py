"""Temperature-scale the class logits, and combine the standardized OOD features into ``inlier_score``.

Temperature scaling is from Guo et al., "On Calibration of Modern Neural Networks" (ICML 2017).
"""

import math

import torch
from torch import Tensor

from sdm_fast.openset import linear
from sdm_fast.openset.buffers import BufferModule
from sdm_fast.openset.linear_head import HeadOutputs, OodFeatures, compute_margins

# Weights of the standardized OOD features. Frequent outliers are each other's neighbors, so the graph features are the
# most informative. Rare outliers have inliers as neighbors, so only the per-sample features are informative.
FREQUENT_OUTLIER_WEIGHTS = OodFeatures(log_mass=0.25, log_diffusion=0.55, max_logit=0.1, neighbor_max_logit=0.1)
RARE_OUTLIER_WEIGHTS = OodFeatures(
    log_mass=0.08,
    max_ridge_score=0.12,
    max_logit=0.4,
    centrality=0.1,
    neighbor_max_logit=0.08,
    density=0.1,
    class_proximity=0.12,
)
# With C classes, a fraction 1 / C² of the weights for rare outliers moves to these, because the logits only describe
# the directions between classes.
SINGLE_CLASS_WEIGHTS = OodFeatures(class_proximity=1.0)
# The penalty, in standard deviations, at an outlier similarity of 1. It is quadratic in the similarity, so that a
# labeled outlier at the boundary of a class has little effect on that class.
OUTLIER_SIMILARITY_PENALTY = 4.5
MIN_STD = 1e-3  # An OOD feature with a smaller standard deviation is constant up to rounding error.

# Where outliers are rare, the pool shows each class's score distribution. This fraction of the differences between
# their lower tails is removed, so that one diffuse class does not receive most of the false flags.
CLASS_EQUALIZATION = 0.7
TAIL_STD_COUNT = 1.6  # the 5% quantile of a normal distribution
MINORITY_CLASS_PENALTY = 0.15  # per unit of log prior below a uniform one
CLASS_PSEUDOCOUNT = 8  # samples with the whole pool's mean and variance, added to each class

MIN_RELATIVE_PRIOR = 0.05  # of a uniform prior. A smaller one would outweigh the logits of a rare but distinct class.
PRIOR_LOGIT_MARGIN = 4.5  # The prior median of the logit scale gives this mean top-2 margin.
# Cross-validation cannot detect a mode of a class that has no label. With n labels per class, the logit scale is
# therefore multiplied by 1 - SINGLE_LABEL_SHRINKAGE / n, and with typical labels by exp(-TYPICALITY_SHRINKAGE * that).
SINGLE_LABEL_SHRINKAGE = 0.5
TYPICALITY_SHRINKAGE = 0.25


class ScoreCalibrator(BufferModule):
    """Converts the outputs of a ``LinearHead`` to calibrated probabilities and inlier scores."""

    logit_scale: Tensor  # () the inverse temperature
    log_prior: Tensor  # (C)
    ood_feature_weights: Tensor  # (OOD features), divided by the features' standard deviations
    ood_feature_means: Tensor  # (OOD features)
    outlier_similarity_penalty: Tensor  # ()
    class_offsets: Tensor  # (C) subtracted from the z-score of a sample of that class

    def forward(self, outputs: HeadOutputs) -> tuple[Tensor, Tensor]:
        """Return the class probabilities (n, C) and the inlier scores (n) in (0, 1)."""
        probabilities, z_scores = self.compute_z_scores(outputs)
        return probabilities, convert_z_scores(z_scores)

    def compute_z_scores(self, outputs: HeadOutputs) -> tuple[Tensor, Tensor]:
        """Return the class probabilities (n, C), and the inlier scores (n) in standard deviations over the nodes."""
        probabilities = (self.logit_scale * outputs.logits + self.log_prior).softmax(1)
        z_scores = ((outputs.ood_features - self.ood_feature_means) * self.ood_feature_weights).sum(1)
        penalties = self.outlier_similarity_penalty * outputs.outlier_similarity.square()
        return probabilities, z_scores - penalties - (probabilities * self.class_offsets).sum(1)


def convert_z_scores(z_scores: Tensor) -> Tensor:
    """Map z-scores to (0, 1). A sigmoid would saturate in float32; the arctangent preserves the order in the tails."""
    return 0.5 + z_scores.atan() / math.pi


def fit_calibrator(
    node_outputs: HeadOutputs, logit_scale: float, prior: Tensor, frequent_outlier_weight: float
) -> ScoreCalibrator:
    """Standardize the OOD features over the nodes, and interpolate their weights for rare and frequent outliers."""
    ood_features = node_outputs.ood_features
    weights = ood_features.new_tensor(RARE_OUTLIER_WEIGHTS)
    weights = weights.lerp(ood_features.new_tensor(SINGLE_CLASS_WEIGHTS), 1 / len(prior) ** 2)
    weights = weights.lerp(ood_features.new_tensor(FREQUENT_OUTLIER_WEIGHTS), frequent_outlier_weight)
    return ScoreCalibrator(
        logit_scale=prior.new_tensor(logit_scale),
        log_prior=prior.clamp(min=MIN_RELATIVE_PRIOR / len(prior)).log(),
        ood_feature_weights=weights / ood_features.std(0, correction=0).clamp(min=MIN_STD),
        ood_feature_means=ood_features.mean(0),
        outlier_similarity_penalty=prior.new_tensor(OUTLIER_SIMILARITY_PENALTY),
        class_offsets=torch.zeros_like(prior),
    )


def compute_class_offsets(probabilities: Tensor, z_scores: Tensor, prior: Tensor) -> Tensor:
    """Return the offsets (C) that equalize the classes' lower tails in a pool with few outliers.

    Even a few outliers can be most of the samples that are assigned to a minority class. Such a class is therefore
    equalized less, and gets a penalty that grows as its ``prior`` falls.
    """
    if len(z_scores) == 0:
        return probabilities.sum(0)
    sizes = probabilities.sum(0) + CLASS_PSEUDOCOUNT
    deviations = z_scores - z_scores.mean()
    means = deviations @ probabilities / sizes
    squared_residuals = (deviations - probabilities @ means).square()
    stds = ((squared_residuals @ probabilities + CLASS_PSEUDOCOUNT * squared_residuals.mean()) / sizes).sqrt()
    tails = means - TAIL_STD_COUNT * stds
    relative_prior = (len(prior) * prior).clamp(max=1)
    offsets = CLASS_EQUALIZATION * (tails - tails @ sizes / sizes.sum())
    return relative_prior * offsets - MINORITY_CLASS_PENALTY * relative_prior.log()


def fit_logit_scale(node_logits: Tensor, out_of_fold_logits: Tensor, labels: Tensor) -> float:
    """Return the inverse temperature.

    Args:
        node_logits: (nodes, C) logits whose mean top-2 margin sets the prior.
        out_of_fold_logits: (N, C) logits of labeled samples.
        labels: (N) their class indices.
    """
    class_sizes = labels.bincount()
    is_non_singleton = class_sizes[labels] > 1
    logits = out_of_fold_logits[is_non_singleton]
    node_margins = compute_margins(node_logits)
    # Active learning labels ambiguous samples, which then tend to be misclassified out of fold. A margin that is more
    # frequent among the labels than among the nodes therefore gets a lower weight.
    margins = compute_margins(logits)
    weights = (_evaluate_cdf(node_margins, margins) / _evaluate_cdf(margins, margins)).clamp(max=1)
    prior_scale = PRIOR_LOGIT_MARGIN / float(node_margins.mean())
    return linear.fit_logit_scale(logits, labels[is_non_singleton], prior_scale, weights)


def compute_logit_shrinkage(labels: Tensor, typicality: float) -> float:
    """Return the factor of the logit scale for few ``labels``, or for typical ones (see ``measure_typicality``)."""
    few_label_shrinkage = 1 - SINGLE_LABEL_SHRINKAGE * float((1 / labels.bincount()).mean())
    return few_label_shrinkage * math.exp(-TYPICALITY_SHRINKAGE * typicality)


def _evaluate_cdf(samples: Tensor, values: Tensor) -> Tensor:
    """Return the fraction of ``samples`` that is at most each of ``values``."""
    return torch.searchsorted(samples.sort().values, values, right=True) / len(samples)
