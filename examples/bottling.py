"""A textbook problem, after the data and before them. The figures are made up.

A machine fills bottles to a mean of mu ounces. The prior of mu is N(12, variance 0.01), a bottle is
N(mu, variance 0.05), and five bottles average 11.88.
"""

import numpy as np
from scipy import stats

import decisolve as ds

machine = ds.Problem(ds.losses.squared, lambda mu: stats.norm(mu, np.sqrt(0.05)), n=5)
prior = stats.norm(12, 0.1)

posterior = machine.posterior(prior, [11.7, 11.9, 12.1, 11.8, 11.9])
print(ds.bayes_action(ds.losses.squared, posterior))
print(ds.credible_interval(posterior))

rules = {"sample mean": np.mean, "Bayes rule": machine.bayes_rule(prior), "always 12": lambda bottles: 12}
mus = [11.8, 11.9, 12.0, 12.3]
print("\nrisk at mu =", *(f"{mu:7}" for mu in mus), " Bayes risk")
for name, rule in rules.items():
    risks = (f"{risk:7.4f}" for risk in machine.risk(rule, mus))
    print(f"{name:12}", *risks, f"{machine.bayes_risk(rule, prior):11.4f}")

print("\nIs the sample mean plus 0.05 admissible?")
print(machine.admissibility(lambda bottles: np.mean(bottles) + 0.05, np.linspace(11.5, 12.5, 21)))
