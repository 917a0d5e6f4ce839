"""Transitions in, `Problem` out, and the bridge to Gymnasium."""
