"""What the user gives: thetas, the sampling function, the loss and rules, each read for many values at once."""
