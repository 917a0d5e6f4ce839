"""For every problem: finite differences, with the controls optimised anew in each round."""
