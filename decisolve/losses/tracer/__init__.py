"""From a user's function to a graph: symbols for NumPy and Python, and a reader of jaxprs."""
