"""Univariate distributions behind one interface, and quadrature over them."""
