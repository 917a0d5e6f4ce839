"""The controlled process: steps, events, the Hamiltonian and simulation."""
