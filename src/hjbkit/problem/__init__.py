"""The classes that users state a problem with, and their checks. It builds the `Model`."""
