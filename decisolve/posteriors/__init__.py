"""Every accepted form of a posterior, turned into states and weights."""
