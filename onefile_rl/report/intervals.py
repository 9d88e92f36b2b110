"""95% intervals over seeds. Both take seeds to be independent, and their scores to be roughly normal."""

import numpy as np
from scipy.special import stdtrit  # the quantile of Student's t; scipy.stats takes twice as long to import


def interval(values: np.ndarray) -> np.ndarray:
    """Student's t interval of the mean over the first axis, as (low, high). It needs two values."""
    margin = stdtrit(len(values) - 1, 0.975) * np.sqrt(variance_of_mean(values))
    return np.array([values.mean(0) - margin, values.mean(0) + margin])


def difference_interval(values: np.ndarray, baseline: np.ndarray) -> np.ndarray:
    """Welch's interval of the mean of `values` less that of `baseline`. It needs two values of each."""
    own, other = variance_of_mean(values), variance_of_mean(baseline)
    share = own / (own + other) if own + other else 0.5  # with no spread, any share gives no margin
    freedom = 1 / (share**2 / (len(values) - 1) + (1 - share) ** 2 / (len(baseline) - 1))
    margin = stdtrit(freedom, 0.975) * np.sqrt(own + other)
    return values.mean() - baseline.mean() + np.array([-margin, margin])


def variance_of_mean(values: np.ndarray) -> np.ndarray:
    return values.var(0, ddof=1) / len(values)
