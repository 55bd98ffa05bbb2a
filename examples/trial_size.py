"""How many patients does a trial need, if its purpose is to choose the better of two treatments?

No prior and no data are needed. The regret is the chance of cure that later patients lose through a wrong choice. The
trial is large enough when the best rule keeps it under a target, whatever the two cure rates are.
"""

from scipy import stats

import decisolve as ds

TARGET = 0.02
cure_rates = ds.Reals(2, lower=0, upper=1)


def trial(n):
    """`n` patients an arm. The data are the numbers cured, and the action is the arm to adopt."""
    return ds.Problem(lambda arm, p: -p[arm], lambda p: (stats.binom(n, p[0]), stats.binom(n, p[1])), [0, 1])


def significance_test(n):
    """The usual rule: adopt the new treatment only if it wins a one-sided z test at 5%."""

    def rule(cured):
        pooled = (cured[0] + cured[1]) / (2 * n)
        return 1 * (cured[1] - cured[0] > 1.645 * (2 * n * pooled * (1 - pooled)) ** 0.5)

    return rule


print("patients an arm  worst regret: minimax rule  significance test")
for n in range(10, 101, 10):
    best = trial(n).minimax(cure_rates, criterion="regret")
    usual = trial(n).worst_case(significance_test(n), cure_rates, criterion="regret")
    print(f"{n:15}  {best.risk:26.4f}  {usual.risk:17.4f}")
    if best.risk <= TARGET:
        break

print(f"\nOf these sizes, {n} an arm is the first to keep the regret under {TARGET}.\n")
print(best)
