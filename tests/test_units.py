"""An action in other units than the state gives the same answer, rescaled."""

import numpy as np
import pytest

import decisolve as ds

X = np.random.default_rng(4).gamma(4, 1, 301)

LOSSES = {
    "absolute": lambda a, x: abs(a - x),
    "window": lambda a, x: abs(a - x) > 0.3,
    "bid": lambda a, x: (a - 9) * (a >= x),
    "ratio": lambda a, x: np.minimum(abs(a / x - 1), 0.2),
    "bump": lambda a, x: -np.exp(-((a - x) ** 2)),
    "cusp": lambda a, x: abs(a - x) ** 0.5,
}


@pytest.mark.parametrize(("action_unit", "state_unit"), [(5e-7, 4e11), (3e11, 1e-9), (1e-9, 1.0)])
@pytest.mark.parametrize("name", LOSSES)
def test_units_of_action_and_state_differ(name, action_unit, state_unit):
    loss = LOSSES[name]
    grid = np.concatenate([X, X + 0.3 - 1e-13, np.linspace(0, 10, 2001)])
    least = loss(grid[:, None], X).mean(axis=1).min()
    decision = ds.bayes_action(lambda a, x: loss(a / action_unit, x / state_unit), X * state_unit)
    assert decision.lower_bound <= least + 1e-9
    assert decision.risk <= least + 1e-8
    assert decision.certified
