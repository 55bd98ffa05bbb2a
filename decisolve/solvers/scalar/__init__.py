"""Methods for an action that is one number."""
