"""Trying controls on the model itself, where the value's gradient cannot see what is coming."""
