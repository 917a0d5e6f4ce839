"""Refinement, truncation of open faces, and the error estimate."""
