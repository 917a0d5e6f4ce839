"""Continuous-time optimal control: state a model, get its value function, policy and error."""

import lazy_loader

# The names are listed in __init__.pyi and load on first use, so that `hjbkit --help` is instant.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
