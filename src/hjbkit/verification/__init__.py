"""Checks of a solution that need no known answer."""
