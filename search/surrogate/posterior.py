"""The posterior of a mixture of linear Gaussian models for the gains of a set of arms."""

from typing import NamedTuple

import numpy as np

from si2ca._search.evaluation.history import FloatArray, IntArray
from si2ca.core.metrics.intervals import Interval

_MAX_COMPONENTS = 600
_SAMPLE_COUNT = 2000


class MixturePrior(NamedTuple):
    """Under component c, the gain of arm a is `features[c, a] * effect[group_indices[a]]`.

    The groups' effects are Gaussian, with the component's mean and standard deviation.
    """

    probabilities: FloatArray
    features: FloatArray
    effect_means: FloatArray
    effect_stds: FloatArray
    group_indices: IntArray
    group_correlations: FloatArray
    hypothesis_indices: IntArray
    """Components with the same index differ only in the size of the effect."""


class Likelihood(NamedTuple):
    """The log-likelihood `score @ g - g @ information @ g / 2` of the first arms' gains g."""

    information: FloatArray
    score: FloatArray


class Posterior:
    """The joint distribution of the arms' gains. Every array is ordered like `features`."""

    def __init__(self, prior: MixturePrior, likelihood: Likelihood) -> None:
        self._likelihood = likelihood
        correlations, observed_count = prior.group_correlations, len(likelihood.score)
        group_count = len(correlations)
        # With effects = mean + factor @ z for a standard normal z, the model is linear in z.
        factors = prior.effect_stds[:, None, None] * np.linalg.cholesky(correlations)
        features = prior.features[:, :observed_count]
        designs = features[:, :, None] * factors[:, prior.group_indices[:observed_count]]
        prior_gains = features * prior.effect_means[:, None]
        residual_scores = likelihood.score - prior_gains @ likelihood.information
        precisions = np.eye(group_count) + designs.mT @ (likelihood.information @ designs)
        roots = np.linalg.inv(np.linalg.cholesky(precisions)).mT
        whitened_scores = (residual_scores[:, None] @ designs @ roots)[:, 0]
        log_weights = (
            np.log(prior.probabilities)
            + (prior_gains * (likelihood.score + residual_scores)).sum(1) / 2
            + (whitened_scores**2).sum(1) / 2
            + np.log(roots.diagonal(axis1=1, axis2=2)).sum(1)
        )
        weights = np.exp(log_weights - log_weights.max())
        self.component_probabilities: FloatArray = weights / weights.sum()

        kept = np.argsort(-log_weights.round(9), kind="stable")[:_MAX_COMPONENTS]
        self._weights = weights[kept] / weights[kept].sum()
        _, self._hypothesis_indices = np.unique(prior.hypothesis_indices[kept], return_inverse=True)
        effect_roots = factors[kept] @ roots[kept]
        effect_shifts = (effect_roots @ whitened_scores[kept, :, None])[..., 0]
        effects = prior.effect_means[kept, None] + effect_shifts
        self._component_means = prior.features[kept] * effects[:, prior.group_indices]
        self._component_roots = (
            prior.features[kept, None] * effect_roots.mT[..., prior.group_indices]
        )
        self.means: FloatArray = self._weights @ self._component_means

    def compute_covariance(self) -> FloatArray:
        deviations = (self._component_means - self.means)[:, None]
        factors = np.concatenate([deviations, self._component_roots], axis=1)
        factors = (np.sqrt(self._weights)[:, None, None] * factors).reshape(-1, len(self.means))
        covariance: FloatArray = factors.T @ factors
        return covariance

    def compute_hypothesis_covariance(self) -> FloatArray:
        """Return the part of the covariance that is due to not knowing the true hypothesis."""
        indices = self._hypothesis_indices
        membership = (np.arange(indices.max() + 1)[:, None] == indices) * self._weights
        weighted_deviations = membership @ (self._component_means - self.means)
        probabilities = np.maximum(membership.sum(1), 1e-300)
        covariance: FloatArray = weighted_deviations.T / probabilities @ weighted_deviations
        return covariance

    def sample_gains(self) -> FloatArray:
        """Return joint samples, one per row. Every call returns the same ones."""
        quantiles = (np.arange(_SAMPLE_COUNT) + 0.5) / _SAMPLE_COUNT
        indices = np.searchsorted(self._weights.cumsum(), quantiles)
        # NumPy guarantees the stream of `RandomState` across versions, unlike `default_rng`'s.
        noise = np.random.RandomState(0).normal(
            size=(_SAMPLE_COUNT, self._component_roots.shape[1])
        )
        samples: FloatArray = self._component_means[indices]
        for group_index, group_noise in enumerate(noise.T):
            samples += group_noise[:, None] * self._component_roots[indices, group_index]
        return samples

    def sample_residuals(self, loadings: FloatArray) -> FloatArray:
        """Return, for each row of `sample_gains`, a sample of the gains that it does not explain.

        The arms' residuals are `loadings @ z`, where z has a standard normal prior.
        """
        information, score = self._likelihood
        observed = loadings[: len(score)]
        covariance = np.linalg.inv(np.eye(loadings.shape[1]) + observed.T @ information @ observed)
        residual_scores = score - self.sample_gains()[:, : len(score)] @ information
        noise = np.random.RandomState(1).normal(size=(_SAMPLE_COUNT, len(covariance)))
        effects = residual_scores @ observed @ covariance + noise @ np.linalg.cholesky(covariance).T
        residuals: FloatArray = effects @ loadings.T
        return residuals


def summarize_samples(samples: FloatArray, estimate: float) -> Interval:
    """Return `estimate` with the 95% credible interval of `samples`."""
    low, high = np.quantile(samples, (0.025, 0.975))
    return Interval(estimate=estimate, low=min(low, estimate), high=max(high, estimate))
