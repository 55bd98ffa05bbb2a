"""Methods that minimise a block of weighted Bayes problems, one a file. `route.solve` picks among them."""
