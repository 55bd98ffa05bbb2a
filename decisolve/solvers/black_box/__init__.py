"""Searches that need only the values of a loss. They prove nothing."""
