"""The controlled process, written once."""
