"""Methods for a convex loss over vectors, or under constraints."""
