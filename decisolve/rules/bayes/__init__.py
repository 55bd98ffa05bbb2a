"""Priors, Bayes rules and Bayes risks. Start at `averages.py`."""
