"""How far a result would move with a fresh set of draws."""
