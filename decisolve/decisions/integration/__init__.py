"""The outer loop for a posterior that is a distribution: nodes go to the solvers, and are refined."""
