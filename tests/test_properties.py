"""Seeded property tests of the recurrences, against their definitions."""

from types import SimpleNamespace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

import reinforce
import trpo
from helpers import ALL_PPO, MLP, each

seeds, fractions = st.integers(0, 2**32 - 1), st.floats(0, 1)


@each(*ALL_PPO, trpo)
@given(seed=seeds, steps=st.integers(1, 12), gamma=fractions, lam=fractions, bootstrap=st.booleans())
def test_gae_equals_its_defining_sum(script, seed, steps, gamma, lam, bootstrap):
    generator = np.random.default_rng(seed)
    rewards, values, next_values = generator.normal(size=(3, steps, 2))
    terminated, truncated = generator.random((2, steps, 2)) < 0.2
    buffer = SimpleNamespace(
        rewards=rewards, values=values, next_values=next_values, terminated=terminated, truncated=truncated
    )
    expected = np.zeros((steps, 2))
    for start, env in np.ndindex(steps, 2):
        for t in range(start, steps):
            goes_on = not terminated[t, env] and (bootstrap or not truncated[t, env])
            delta = rewards[t, env] + gamma * next_values[t, env] * goes_on - values[t, env]
            expected[start, env] += (gamma * lam) ** (t - start) * delta
            if terminated[t, env] or truncated[t, env]:
                break
    args = script.Args(gamma=gamma, gae_lambda=lam, bootstrap_timeouts=bootstrap)
    assert script.compute_gae(buffer, args) == approx(expected)


@each(*MLP)
@given(seed=seeds, sizes=st.lists(st.integers(1, 9), min_size=1, max_size=12), offset=st.floats(-1e6, 1e6))
def test_running_moments_equal_numpy_on_the_whole_data(script, seed, sizes, offset):
    rows = np.random.default_rng(seed).normal(offset, 3, (sum(sizes), 2))
    moments = script.RunningMoments(2)
    for chunk in np.split(rows, np.cumsum(sizes)[:-1]):
        moments.update(chunk)
    # The starting state counts as 1e-4 of a sample with mean 0 and variance 1: half at -1, half at 1.
    data, weights = np.vstack([rows, [-1, -1], [1, 1]]), [1] * len(rows) + [5e-5] * 2
    mean = np.average(data, 0, weights)
    assert moments.mean == approx(mean)
    assert moments.var == approx(np.average((data - mean) ** 2, 0, weights))


@given(episodes=st.lists(st.lists(st.floats(-9, 9), min_size=1, max_size=6), min_size=1), gamma=fractions)
def test_returns_to_go_equal_their_defining_sum(episodes, gamma):
    ended = [t == len(episode) - 1 for episode in episodes for t in range(len(episode))]
    expected = [sum(gamma**k * r for k, r in enumerate(e[t:])) for e in episodes for t in range(len(e))]
    assert reinforce.returns_to_go(sum(episodes, []), ended, gamma) == approx(expected, abs=1e-9)
