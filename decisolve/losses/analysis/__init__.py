"""What a graph shows about a loss: its ranges, switches, convexity and other structure."""
