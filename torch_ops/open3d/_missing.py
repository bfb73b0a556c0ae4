"""The error for the parts of Open3D that are not here."""

from collections.abc import Callable
from typing import NoReturn


def missing(module: str, present: list[str]) -> Callable[[str], NoReturn]:
    """A `__getattr__` for a module."""

    def fail(name: str) -> NoReturn:
        raise AttributeError(
            f"{module} does not implement {name}. Of Open3D's names it has {', '.join(present)}"
        )

    return fail
