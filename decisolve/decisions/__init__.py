"""Acting on a posterior: the public calls and their results."""
