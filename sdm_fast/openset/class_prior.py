"""Estimate the class prior of the pool's inliers, before any graph is built.

A large cluster that a classifier assigns to a class is either that class or an unknown class next to it. The labeled
samples decide which: they are a sample of their class, so the pool's members of that class look like them, and an
unknown class does not. Labels that answer queries are no such sample, but every large cluster has one, so their classes
can be counted directly.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sdm_fast.openset import linear
from sdm_fast.ops.top_k import find_top_k
from sdm_fast.reference.transport import l2_normalize

EM_ITERATIONS = 30
PSEUDOCOUNT = 2.0
PRIOR_LOGIT_SCALE = 8.0  # for ridge regression onto one-hot targets
# A sample's typicality is 1.5 * sigmoid(2 z + 1), where z is its score standardized on the labeled samples. This has a
# mean of 1 over the class, and is negligible from three standard deviations below its mean.
TYPICALITY_GAIN = 1.5
TYPICALITY_SLOPE = 2.0
TYPICALITY_OFFSET = 1.0
# This fraction of the atypical samples is divided evenly among the classes. Outliers make every count uncertain, so the
# more there are, the closer the prior stays to uniform.
ATYPICAL_PSEUDOCOUNT_FRACTION = 0.5
FEW_LABEL_LOG_STD = 3.7  # With n labels per class, the classifier's bias adds an error of this / n to a log class size.
COUNT_LOG_STD = 0.9  # the error of a log class size that is counted from queried labels
COUNT_EXPONENT = 0.5  # The prior is this power of such counts, because the counts themselves suppress the rare classes.


class ClassPrior(NamedTuple):
    probabilities: Tensor  # (C) of the classes among the pool's inliers
    pool_labels: Tensor  # (M) the most probable class of each pool sample

    def compute_entropy(self) -> float:
        return -float((self.probabilities * self.probabilities.log()).sum())


def estimate_class_prior(labeled: Tensor, labels: Tensor, pool: Tensor, log_std: float) -> ClassPrior:
    """Estimate the prior from the features ``labeled`` (N, d), their ``labels`` (N) and ``pool`` (M, d).

    ``log_std`` is ``HeadConfig.class_size_log_std``.
    """
    one_hot = F.one_hot(labels).to(labeled)
    label_counts = one_hot.sum(0)
    if len(label_counts) == 1 or len(pool) == 0:
        return ClassPrior(torch.ones_like(label_counts).softmax(0), labels.new_zeros(len(pool)))
    labeled = l2_normalize(labeled)
    pool = l2_normalize(pool)
    class_means = linear.compute_class_means(labeled, one_hot)
    center = class_means.mean(0)
    labeled_scores, pool_scores = linear.predict_ridge_leave_one_out(
        l2_normalize(labeled - center), one_hot, l2_normalize(pool - center)
    )
    logit_scale = linear.fit_logit_scale(labeled_scores, labels, PRIOR_LOGIT_SCALE)
    pool_logits = logit_scale * pool_scores
    posteriors = _adapt_posteriors(pool_logits)

    # Two scores reveal samples that are unlike the labels of their class: the classifier's, and the projection on the
    # difference between the mean of those labels and the mean of the pool samples that are assigned to the class.
    own_scores = labeled_scores.gather(1, labels[:, None]).squeeze(1)
    counts = _count_typical_samples(pool_scores, own_scores, one_hot, posteriors)
    pool_means = (posteriors.T @ pool + class_means) / (posteriors.sum(0)[:, None] + 1)
    differences = class_means - pool_means
    pool_projections = pool @ differences.T - (pool_means * differences).sum(1)
    leave_one_out_means = class_means[labels].lerp(labeled, -1 / (label_counts[labels, None] - 1).clamp(min=1))
    own_projections = ((labeled - pool_means[labels]) * (leave_one_out_means - pool_means[labels])).sum(1)
    counts = (counts * _count_typical_samples(pool_projections, own_projections, one_hot, posteriors)).sqrt()

    atypical_count = (len(pool) - counts.sum()).clamp(min=0)
    log_sizes = (counts + ATYPICAL_PSEUDOCOUNT_FRACTION * atypical_count / len(counts) + 1).log()
    error_variance = log_std**2 + (FEW_LABEL_LOG_STD / label_counts).square().mean()
    log_prior = _shrink_log_sizes(log_sizes, error_variance).log_softmax(0)
    return ClassPrior(log_prior.exp(), (pool_logits + log_prior).argmax(1))


def count_class_prior(labeled: Tensor, labels: Tensor, outliers: Tensor, pool: Tensor) -> ClassPrior:
    """Count the samples of ``pool`` (M, d) by their nearest label, for labels that cover all of its clusters.

    ``labeled`` (N, d) have the ``labels`` (N). A sample that is nearer to one of ``outliers`` (K, d) is not counted.
    """
    if labels.max() == 0:
        return ClassPrior(labeled.new_ones(1), labels.new_zeros(len(pool)))
    pool = l2_normalize(pool)
    similarities, nearest = find_top_k(pool, l2_normalize(labeled), 1)
    pool_labels = labels[nearest[:, 0]]
    counted_labels = pool_labels
    if len(outliers):
        counted_labels = pool_labels[(similarities >= find_top_k(pool, l2_normalize(outliers), 1)[0])[:, 0]]
    sizes = torch.cat([labels, counted_labels]).bincount().to(labeled) + 1
    return ClassPrior((COUNT_EXPONENT * _shrink_log_sizes(sizes.log(), COUNT_LOG_STD**2)).softmax(0), pool_labels)


def _shrink_log_sizes(log_sizes: Tensor, error_variance: Tensor | float) -> Tensor:
    """Apply James-Stein shrinkage with a squared ratio, which leaves clearly skewed sizes nearly unchanged."""
    return (1 - (error_variance / log_sizes.var()).square()).clamp(min=0) * log_sizes


def _adapt_posteriors(logits: Tensor) -> Tensor:
    """Return the posteriors (M, C) under the class prior that EM finds for ``logits``, which assume a uniform one."""
    log_prior = logits.new_zeros(logits.shape[1])
    for _ in range(EM_ITERATIONS):
        log_prior = ((logits + log_prior).softmax(1).sum(0) + PSEUDOCOUNT).log()
    return (logits + log_prior).softmax(1)


def _count_typical_samples(pool_scores: Tensor, own_scores: Tensor, one_hot: Tensor, posteriors: Tensor) -> Tensor:
    """Count each class's pool samples whose ``pool_scores`` (M, C) are as high as its labels' ``own_scores`` (N)."""
    means = one_hot.T @ own_scores / one_hot.sum(0)
    degrees_of_freedom = max(1, one_hot.shape[0] - one_hot.shape[1])
    std = ((own_scores - one_hot @ means).square().sum() / degrees_of_freedom).sqrt() + linear.EPSILON
    typicality = TYPICALITY_GAIN * (TYPICALITY_SLOPE * (pool_scores - means) / std + TYPICALITY_OFFSET).sigmoid()
    return (posteriors * typicality).sum(0)
