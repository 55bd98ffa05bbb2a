"""Ways to run the inner work of a solver: in NumPy, compiled for the CPU, or on an accelerator."""
