"""Modes, credible intervals and credible sets."""
