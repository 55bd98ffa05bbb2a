"""Split an advertising budget over channels whose returns saturate and are uncertain.

The draws are simulated. They stand for the posterior of a marketing mix model.
"""

import numpy as np

import decisolve as ds

TARGET = 950

channels = ["search", "social", "video", "radio", "print"]
rng = np.random.default_rng(0)
draws = {
    # The most that a channel can bring in, and the spend that reaches 63% of it, in thousands of dollars.
    "ceiling": rng.lognormal(np.log([600, 450, 700, 200, 90]), [0.1, 0.3, 0.7, 0.3, 0.3], (2000, 5)),
    "scale": rng.lognormal(np.log([120, 130, 260, 80, 90]), 0.2, (2000, 5)),
}


def revenue(spend, x):
    return np.sum(x["ceiling"] * (1 - np.exp(-spend / x["scale"])))


def loss(spend, x, caution):
    """Revenue is a gain, and each dollar short of the target counts `caution` times more."""
    earned = revenue(spend, x)
    return -earned + caution * max(TARGET - earned, 0)


# 500 to spend, of which a contract commits 20 to print, and at most 60% may go to search and social.
plans = ds.Reals(5, lower=[0, 0, 0, 0, 20], constraints=lambda spend: [spend.sum() == 500, spend[0] + spend[1] <= 300])
cautions = [0, 2, 10]
decision = ds.bayes_action(loss, draws, plans, params={"caution": cautions})

print("caution", *(f"{channel:>7}" for channel in channels), " revenue  chance of a miss  certified")
for caution, spend, certified in zip(cautions, decision.action, decision.certified):
    mean = ds.posterior_risk(revenue, draws, spend)
    miss = ds.posterior_risk(lambda spend, x: revenue(spend, x) < TARGET, draws, spend)
    print(f"{caution:7}", *(f"{amount:7.1f}" for amount in spend), f"{mean:8.0f}  {miss:16.1%}  {certified!s:>9}")
