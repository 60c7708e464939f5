"""Parametrised problems. Each name in `__all__` also works on the command line."""

__all__: list[str] = []
