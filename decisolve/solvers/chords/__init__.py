"""Global search that bounds the risk between the actions tried, working on groups of similar draws."""
