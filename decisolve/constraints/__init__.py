"""The set of actions that bounds and constraints allow, and the small convex programs over it."""

from decisolve.constraints.feasible import FeasibleSet, feasible_set, feasible_sets

__all__ = ["FeasibleSet", "feasible_set", "feasible_sets"]
