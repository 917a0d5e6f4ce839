"""The command line: arguments in, report and files out."""

from hjbkit.cli.commands import app

__all__ = ["app"]
