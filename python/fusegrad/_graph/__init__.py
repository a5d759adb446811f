"""What the operators' compile patterns are written with: reading a graph, and proposing calls."""
