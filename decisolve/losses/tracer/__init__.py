"""From a user's function to a graph: symbols that record what is done to them, and the rules that they follow."""

from decisolve.losses.tracer import array_rules, ufunc_rules  # noqa: F401  (they teach symbols the NumPy functions)
