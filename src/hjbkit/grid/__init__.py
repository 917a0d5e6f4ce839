"""The grid solver: a Markov chain on a mesh, refined until its error is small."""
