"""Games against nature: minimax rules and actions, and admissibility. Start at `minimax.py`."""
