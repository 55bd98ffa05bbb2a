"""What gain in SAT score should each of eight coaching programmes guarantee?

The estimates and standard errors are real: Rubin (1981), "Estimation in parallel randomized experiments", rounded as
they are usually quoted. The prices are made up.
"""

import numpy as np

import decisolve as ds

schools = list("ABCDEFGH")
estimate = np.array([28, 8, -3, 7, -1, 1, 18, 12])
error = np.array([15, 10, 16, 11, 9, 11, 10, 18])


def draw_effects(count, rng):
    """Posterior draws (count, school) of the true effects, which are N(mu, tau^2) with flat priors on mu and tau."""
    tau = np.linspace(0.01, 60, 3000)[:, None]
    weight = 1 / (error**2 + tau**2)
    precision = weight.sum(axis=1, keepdims=True)
    centre = (weight * estimate).sum(axis=1, keepdims=True) / precision
    density = np.prod(np.sqrt(weight) * np.exp(-weight * (estimate - centre) ** 2 / 2), axis=1) / precision[:, 0] ** 0.5
    rows = rng.choice(len(tau), count, p=density / density.sum())
    mu = rng.normal(centre[rows], precision[rows] ** -0.5)
    trust = tau[rows] ** 2 * weight[rows]
    return rng.normal(mu + trust * (estimate - mu), error * np.sqrt(trust))


def loss(promise, effect):
    """Dollars a student. A promised point earns 20; a broken promise costs 50, and 40 for each point short."""
    if effect >= promise:
        return -20 * promise
    return -20 * promise + 50 + 40 * (promise - effect)


effects = draw_effects(4000, np.random.default_rng(1981))
decision = ds.bayes_action(loss, ds.Draws(effects, batch=1), ds.Reals(lower=0))
naive = ds.posterior_risk(loss, ds.Draws(effects, batch=1), estimate.clip(0))

print("Points that each programme should guarantee, and its expected profit in dollars a student\n")
print("school  estimate  guarantee  profit  profit if it guaranteed its estimate")
for school, raw, promise, risk, raw_risk in zip(schools, estimate, decision.action, decision.risk, naive):
    print(f"{school:6}  {raw:8}  {promise:9.1f}  {-risk:6.0f}  {-raw_risk:6.0f}")
print(f"\nProven best for these draws: {decision.certified.sum()} of {len(schools)}")
print(f"Method: {decision.method}")
