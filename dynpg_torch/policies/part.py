"""The base of the library's own modules, which a policy file can rebuild by name."""

import inspect
from typing import Any

from torch import nn

PARTS: dict[str, type["Part"]] = {}


class Part(nn.Module):
    """A module that keeps each constructor argument as an attribute of the same name.

    Arguments are JSON values, tensors, modules or lists of modules. Only subclasses in this
    package are registered, so a file can never name other code.
    """

    def __init_subclass__(cls) -> None:
        if cls.__module__.startswith(f"{__package__}."):
            PARTS[cls.__name__] = cls

    def arguments(self) -> dict[str, Any]:
        """The constructor arguments that give a module of this shape."""
        names = list(inspect.signature(type(self).__init__).parameters)[1:]
        return {name: getattr(self, name) for name in names}
