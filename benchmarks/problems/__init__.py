"""Seeded decision problems whose answers are found without decisolve."""
