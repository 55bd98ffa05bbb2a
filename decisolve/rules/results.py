"""What the calls on a `Problem` return."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from decisolve.arrays import Array
from decisolve.posteriors.draws import Draws
from decisolve.rules.rule import Rule


@dataclass(frozen=True, repr=False, eq=False)
class WorstCase:
    """The largest risk of a rule.

    Attributes:
        risk: The largest risk, or regret, that was found.
        theta: Where it is.
        searched: Whether a range was searched, rather than given thetas compared.
    """

    risk: float
    theta: Any
    searched: bool

    def __repr__(self) -> str:
        scope = (
            "by a search of the range" if self.searched else "among the given thetas; nothing is claimed between them"
        )
        return f"WorstCase(risk {self.risk:.8g} at theta = {_brief(self.theta)}, {scope})"


@dataclass(frozen=True, repr=False, eq=False)
class Minimax:
    """A minimax rule, and the evidence for it.

    Attributes:
        rule: The rule. Where several are minimax, no other dominates it on `thetas`.
        risk: Its worst risk, or regret, recomputed from the rule.
        lower_bound: No rule's worst case is below this, the Bayes risk of `prior`; -inf where nothing is proven.
        certified: Whether `gap` and any integration error are within `tol` times the loss's spread. Never true over
            a range, where the worst case is found by search and is not bounded.
        prior: The least favourable prior.
        thetas: The thetas that were given, or those that the search of a range ended with.
        risks: The rule's risk, or regret, at each of them.
        data: The y at which the rule was solved, along a first axis; a tuple of such arrays for tuple data.
        criterion: "risk" or "regret".
        searched: Whether a range was searched.
        method: The route taken, in words.
    """

    rule: Rule
    risk: float
    lower_bound: float
    certified: bool
    prior: Draws
    thetas: Any
    risks: Array
    data: Any
    criterion: str
    searched: bool
    method: str

    @property
    def gap(self) -> float:
        """`risk - lower_bound`: how much better any rule's worst case could be."""
        return self.risk - self.lower_bound

    def __repr__(self) -> str:
        if self.searched:
            scope = "a range: the lower bound holds throughout, and the worst case is found by search"
        else:
            scope = f"the {len(self.risks):,} given only; nothing is claimed between them"
        rows = {
            f"worst {self.criterion}": f"{self.risk:.10g}",
            "lower bound": f"{self.lower_bound:.10g} (gap {self.gap:.2g}, {'' if self.certified else 'not '}certified)",
            "rule": repr(self.rule),
            "prior": repr(self.prior),
            "thetas": scope,
            "method": self.method,
        }
        return "\n".join(["Minimax", *(f"  {name:<13}{text}" for name, text in rows.items())])


@dataclass(frozen=True, repr=False, eq=False)
class Admissibility:
    """Whether any rule does at least as well at every theta, and better at one.

    Attributes:
        admissible: True with `prior`, False with `better`, or None where neither was found.
        better: A rule that dominates, with its risks computed afresh.
        prior: A prior for which the rule is Bayes, either uniquely or with every weight positive.
        thetas: The thetas that the verdict is about; for a range, a grid over it.
    """

    admissible: bool | None
    better: Rule | None
    prior: Draws | None
    thetas: Any

    def __repr__(self) -> str:
        verdict = {
            True: "admissible: it is Bayes for .prior",
            False: "not admissible: .better dominates it",
            None: "undecided: neither a dominating rule nor a prior was found",
        }[self.admissible]
        count = len(next(iter(self.thetas.values())) if isinstance(self.thetas, dict) else self.thetas)
        return f"Admissibility({verdict}; on these {count:,} thetas, and nothing is claimed between them)"


def _brief(theta: Any) -> str:
    if isinstance(theta, dict):
        return "{" + ", ".join(f"{name!r}: {_brief(value)}" for name, value in theta.items()) + "}"
    return np.array2string(np.asarray(theta), precision=6, threshold=8)
