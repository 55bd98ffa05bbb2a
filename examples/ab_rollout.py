"""Which checkout page to roll out after an A/B test, and whether more testing could pay.

The counts and prices are made up.
"""

import numpy as np

import decisolve as ds

# Orders and visitors in the test.
test = {"current": (412, 10_000), "one-click": (455, 10_000), "free shipping": (512, 10_000)}
margin = {"current": 30.0, "one-click": 30.0, "free shipping": 26.5}
launch_cost = {"current": 0, "one-click": 40_000, "free shipping": 10_000}

rng = np.random.default_rng(0)
rates = {page: rng.beta(1 + orders, 1 + shown - orders, 20_000) for page, (orders, shown) in test.items()}


def loss(page, rate, visitors=1_000_000):
    """Dollars lost in a year, against keeping the current page."""
    return launch_cost[page] - visitors * (margin[page] * rate[page] - margin["current"] * rate["current"])


decision = ds.bayes_action(loss, rates, list(test))
print(decision)
lead = np.diff(np.sort(decision.risks))[0]
print(f"\nIts lead is ${lead:,.0f}, with a Monte Carlo error of ${decision.margin_mcse:,.0f}.")
print(f"No further test is worth more than ${ds.evpi(loss, rates, list(test)):,.0f}.\n")

traffic = [50_000, 200_000, 1_000_000, 5_000_000]
for visitors, page in zip(traffic, ds.bayes_action(loss, rates, list(test), params={"visitors": traffic}).action):
    print(f"With {visitors:>9,} visitors a year: {page}")
