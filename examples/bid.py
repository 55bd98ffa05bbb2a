"""A sealed bid for a contract. The lowest bid wins, so profit falls off a cliff at the best rival's price.

The draws are simulated: a cheap rival enters one time in three.
"""

import numpy as np
from scipy.optimize import minimize

import decisolve as ds

rng = np.random.default_rng(0)
cheap_rival = rng.random(4000) < 1 / 3
draws = {
    "rival": np.where(cheap_rival, rng.normal(105, 3, 4000), rng.normal(135, 6, 4000)),
    "cost": rng.lognormal(np.log(80), 0.1, 4000),
}


def loss(bid, x):
    """Thousands of dollars."""
    return x["cost"] - bid if bid < x["rival"] else 0.0


decision = ds.bayes_action(loss, draws)
print(decision)
print(f"\nBid {decision.action:.1f}, give or take {decision.mcse:.1f} from Monte Carlo error.")
print(
    f"It wins {np.mean(decision.action < draws['rival']):.0%} of the time, for a mean profit of {-decision.risk:.1f}."
)

local = minimize(lambda bid: ds.posterior_risk(loss, draws, bid[0]), [100.0], method="Nelder-Mead")
print(f"A local search from 100 stops at {local.x[0]:.1f}, for a mean profit of {-local.fun:.1f}.")
