"""The errors that decisolve raises. Each message names the cause and the fix."""


class DecisionError(ValueError):
    """The problem cannot be solved as it is stated."""


class Unbounded(DecisionError):
    """There is evidence that no finite best risk or action exists."""


class Infeasible(DecisionError):
    """No action satisfies the bounds and constraints."""
