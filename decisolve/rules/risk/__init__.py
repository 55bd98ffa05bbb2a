"""The risk of a given rule at each theta, and its worst case. Start at `curve.py`."""
