"""Pictures of decisions, on matplotlib. Each function takes `ax=` and returns the axes that it drew on."""

from decisolve.plot.actions import expected_loss
from decisolve.plot.densities import credible_set
from decisolve.plot.rules import minimax, risk_curves

__all__ = ["credible_set", "expected_loss", "minimax", "risk_curves"]
