"""The normal form of a problem, which is all that solvers see."""
