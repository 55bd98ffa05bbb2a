"""Write the loss, hand over what you believe, get the best action and a proof of how good it is."""

from decisolve import losses, plot
from decisolve.decisions.bayes_action import bayes_action
from decisolve.decisions.decision import Decision
from decisolve.decisions.information import evpi
from decisolve.decisions.posterior_risk import posterior_risk
from decisolve.decisions.sets.credible import CredibleInterval, CredibleSet
from decisolve.decisions.sets.estimates import credible_interval, credible_set, posterior_mode
from decisolve.errors import DecisionError, Infeasible, Unbounded
from decisolve.posteriors.distributions.density import Density
from decisolve.posteriors.draws import Draws
from decisolve.progress import show_progress
from decisolve.rules.games.no_data import minimax_action
from decisolve.rules.model.choices import Mix
from decisolve.rules.problem import Problem
from decisolve.rules.results import Admissibility, Minimax, WorstCase
from decisolve.rules.rule import Rule
from decisolve.spaces import Finite, Integers, Intervals, Reals, Simplex

__all__ = [
    "Admissibility",
    "CredibleInterval",
    "CredibleSet",
    "Decision",
    "DecisionError",
    "Density",
    "Draws",
    "Finite",
    "Infeasible",
    "Integers",
    "Intervals",
    "Minimax",
    "Mix",
    "Problem",
    "Reals",
    "Rule",
    "Simplex",
    "Unbounded",
    "WorstCase",
    "bayes_action",
    "credible_interval",
    "credible_set",
    "evpi",
    "losses",
    "minimax_action",
    "plot",
    "posterior_mode",
    "posterior_risk",
    "show_progress",
]
