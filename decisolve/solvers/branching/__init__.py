"""Branch and bound, for any traced loss in up to three dimensions."""
