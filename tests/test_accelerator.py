"""The route that an accelerator takes, run here on jax's CPU device."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import decisolve as ds

DRAWS = np.random.default_rng(2).gamma(3, 1, (80, 2001))


@pytest.fixture(params=["resident", "host"])
def draws(request, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    if request.param == "host":
        return ds.Draws(DRAWS, batch=0)
    for module in ("values", "sample"):
        monkeypatch.setattr(f"decisolve.posteriors.{module}.is_on_device", lambda array: isinstance(array, jax.Array))
    with jax.enable_x64(True):
        return ds.Draws(jnp.asarray(DRAWS), batch=0)


def test_convex_losses(draws):
    c = np.linspace(0.5, 1.5, 80)
    smooth = ds.bayes_action(lambda a, x, c: np.exp(c * (a - x)) - c * a, draws, params={"c": c})
    kinked = ds.bayes_action(ds.losses.pinball(0.8), draws)
    np.testing.assert_allclose(smooth.action, -np.log(np.exp(-c[:, None] * DRAWS).mean(axis=1)) / c, rtol=1e-9)
    np.testing.assert_array_equal(kinked.action, np.sort(DRAWS)[:, 1600])
    assert smooth.certified.all()
    assert kinked.certified.all()
    assert smooth.risk_mcse.shape == (80,)


def test_a_loss_with_a_jump(draws):
    decision = ds.bayes_action(lambda a, x: (a - 6) * (a >= x), draws)
    np.testing.assert_allclose(decision.risk, ((np.sort(DRAWS) - 6) * np.arange(1, 2002) / 2001).min(axis=1))
    assert decision.certified.all()


def test_options(draws):
    decision = ds.bayes_action(lambda a, x: x if a == "go" else 3.0, draws, ["go", "stay"])
    np.testing.assert_allclose(decision.risk, np.minimum(DRAWS.mean(axis=1), 3))
