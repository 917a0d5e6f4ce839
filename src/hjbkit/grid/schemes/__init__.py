"""The schemes. Each solves the HJB equation on one mesh, and gives a `Level`."""
