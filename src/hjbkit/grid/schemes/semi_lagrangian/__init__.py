"""For motion without chance: every candidate move is stored, and the best one wins."""
