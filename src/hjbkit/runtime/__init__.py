"""Compilation, batching, threads, processes and devices."""
