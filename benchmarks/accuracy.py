"""How often decisolve and the usual scipy recipes are right, on seeded problems with independent answers.

`python -m benchmarks.accuracy --seed 1` draws a fresh set. Each miss is listed with its number, for `--only`.
"""

import argparse
import time
import warnings
from typing import NamedTuple

import numpy as np
from scipy import optimize

import decisolve as ds
from benchmarks.problems.scalar import scalar_case
from benchmarks.problems.vector import vector_case
from benchmarks.timing import print_table

# Solved means a risk within this share of the loss's spread of the least. A certificate is held to its own 1e-6.
SOLVED, CERTIFIED = 1e-4, 1e-6


class Outcome(NamedTuple):
    solved: bool
    claimed: bool
    wrong: bool
    seconds: float
    note: str = ""


def draw_case(seed, number):
    with warnings.catch_warnings(action="ignore"):
        return (vector_case if number % 5 == 4 else scalar_case)(np.random.default_rng([seed, number]))


def excess(case, action):
    """The risk above the independent answer's, beyond rounding, as a share of the spread. Infinite if not allowed."""
    room = 1e-7 * np.abs(case.start).max()
    if case.bounds and not np.all((case.bounds[0] <= action) & (action <= case.bounds[1])):
        return np.inf
    for constraint in case.constraints:
        slack = constraint["fun"](action)
        if slack < -room or (constraint["type"] == "eq" and slack > room):
            return np.inf
    return _above(case, case.risk(action), case.risk(case.best))


def _above(case, risk, reference):
    over = float(risk) - float(reference) - 1e-13 * abs(float(reference)) if np.isfinite(reference) else np.inf
    return max(over, 0.0) / case.spread()


def run_decisolve(case):
    """Also wrong, certified or not: a lower bound above the answer, a risk that is not the action's, or any error."""
    start = time.process_time()
    try:
        with warnings.catch_warnings(action="error", category=RuntimeWarning):
            decision = ds.bayes_action(*case.arguments, params=case.params)
    except Exception as error:
        return Outcome(False, False, True, time.process_time() - start, f"{type(error).__name__}: {error}"[:120])
    seconds = time.process_time() - start
    fields = decision.action, decision.risk, decision.lower_bound, decision.certified
    action, risk, bound, certified = (np.asarray(field)[case.row] for field in fields)
    over, attained = excess(case, action), case.risk(action)
    faults = {
        "certified above the least risk": over if certified else 0.0,
        "bound above the least risk": _above(case, bound, case.risk(case.best)),
        "risk not attained": _above(case, max(risk, attained), min(risk, attained)),
    }
    notes = [f"{fault} by {size:.1e}" for fault, size in faults.items() if not size <= 1.01 * CERTIFIED]
    note = "; ".join(notes) or f"{over:.0e} above the least risk, gap {_above(case, risk, bound):.0e}"
    return Outcome(over <= SOLVED, bool(certified), bool(notes), seconds, note)


def _brent(case):
    # It takes two bounds or none.
    if np.ndim(case.start) or np.isfinite(case.bounds).sum() == 1:
        return None
    return optimize.minimize_scalar(case.risk, bounds=case.bounds if np.isfinite(case.bounds).all() else None)


def _minimize(case, method=None):
    bounds = optimize.Bounds(*case.bounds) if np.isfinite(case.bounds).any() else None
    risk = lambda action: case.risk(action.reshape(np.shape(case.start)))
    return optimize.minimize(risk, case.start, method=method, bounds=bounds, constraints=case.constraints)


RECIPES = {
    "minimize_scalar": _brent,
    "minimize (BFGS, L-BFGS-B or SLSQP)": _minimize,
    "minimize (Nelder-Mead)": lambda case: None if case.constraints else _minimize(case, "Nelder-Mead"),
}


def run_recipe(recipe, case):
    """None where the recipe does not apply. It gets the exact risk function, and a start in the right units."""
    start = time.process_time()
    with warnings.catch_warnings(action="ignore"):
        result = recipe(case) if case.bounds else None
    if result is None:
        return None
    seconds, solved = time.process_time() - start, excess(case, np.reshape(result.x, np.shape(case.start))) <= SOLVED
    return Outcome(solved, bool(result.success), bool(result.success) and not solved, seconds)


def _summary(name, outcomes):
    solved, claimed, wrong, seconds = np.array([outcome[:4] for outcome in outcomes]).T
    shares = [f"{share.mean():.1%}" for share in (solved, claimed)]
    return [name, len(outcomes), *shares, f"{wrong.sum():.0f} ({wrong.mean():.1%})", float(np.median(seconds) * 1e3)]


def main(seed: int = 0, numbers=range(1000)) -> None:
    ours, provable, peers, groups = [], [], {name: [] for name in RECIPES}, {}
    print("\n### Problems that decisolve missed, or left unproven although they can be traced\n")
    for number in numbers:
        case = draw_case(seed, number)
        outcome, traceable = run_decisolve(case), case.labels["spelling"] != "black box"
        if outcome.wrong or not outcome.solved or (traceable and not outcome.claimed) or outcome.seconds > 10:
            print(
                f"- {number} ({', '.join(case.labels.values())}; {outcome.seconds:.1f} s): {outcome.note}", flush=True
            )
        ours.append(outcome)
        provable += [outcome] * (traceable and np.size(case.start) <= 3)
        for kind in ("spelling", "posterior", "space", "units"):
            groups.setdefault(f"{kind}: {case.labels[kind]}", []).append(outcome)
        for name, recipe in RECIPES.items():
            peers[name] += filter(None, [run_recipe(recipe, case)])
    header = ["problems", "solved", "certified, or success claimed", "wrong", "median CPU ms"]
    rows = {"decisolve": ours, "decisolve: traceable, up to 3 dimensions (target: 95% certified, 0 wrong)": provable}
    print_table(f"Seed {seed}", ["", *header], [_summary(*row) for row in (rows | peers).items() if row[1]])
    print_table("decisolve, by kind of problem", ["", *header], [_summary(*row) for row in sorted(groups.items())])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--only", type=int, nargs="+", help="run just the problems with these numbers")
    options = parser.parse_args()
    main(options.seed, options.only or range(options.count))
