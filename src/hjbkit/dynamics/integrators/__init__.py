"""Four ways to take a step. Each gives a `Transition`."""
