"""The grid solver: a Markov chain on a lattice, refined until its error is small."""
