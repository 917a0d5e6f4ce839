"""The solvers that train a network."""
