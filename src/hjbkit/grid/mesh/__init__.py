"""Nodes, interpolation and stencils."""
