"""The law of the return."""
