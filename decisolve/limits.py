"""The sizes past which a call is refused before it takes any memory for them."""

from decisolve.errors import DecisionError

# Each kind of size: the most allowed, and what to do about more.
LIMITS = {
    "entries in one action": (5_000, "If the entries do not interact, solve them as a batch of scalar problems."),
    "options": (1_000_000, "For a range of numbers, use ds.Integers or ds.Reals with bounds."),
    "problems in one call": (20_000_000, "Check that params broadcast as you meant, or solve the batch in parts."),
    "numbers in one posterior": (500_000_000, "Thin the draws, or name the axes that hold separate problems as batch."),
    "numbers in the result": (500_000_000, "Solve the batch in parts."),
}


def check_size(size: int, kind: str) -> None:
    """Raise unless `size` is within the limit for its kind."""
    most, remedy = LIMITS[kind]
    if size > most:
        raise DecisionError(f"There are {size:,} {kind}, but the limit is {most:,}. {remedy}")
