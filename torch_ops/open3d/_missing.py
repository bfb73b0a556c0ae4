"""The error for the parts of Open3D that are not here."""

import dis
import sys
from collections.abc import Callable
from typing import Any, NoReturn

# Open3D-ML imports these along with any of its models, and only some of them call one.
_DEFERRED = ("nms", "roi_pool", "trilinear_devoxelize_forward", "trilinear_devoxelize_backward")


def missing(
    module: str, present: list[str], find: Callable[[str], Any] | None = None
) -> Callable[[str], Any]:
    """A `__getattr__` for a module. `find` may know more names, and gives None for the others."""

    def fail(name: str) -> Any:
        if find is not None and (found := find(name)) is not None:
            return found
        message = (
            f"{module} does not implement {name}. Of Open3D's names it has {', '.join(present)}"
        )
        # `from ... import` would replace an AttributeError with a message of its own.
        caller = sys._getframe(1)
        if dis.opname[caller.f_code.co_code[caller.f_lasti]] != "IMPORT_FROM":
            raise AttributeError(message)
        if name not in _DEFERRED or "ml3d.torch." not in caller.f_globals.get("__name__", ""):
            raise ImportError(message)

        def refuse(*arguments: Any, **keywords: Any) -> NoReturn:
            raise NotImplementedError(message)

        return refuse

    return fail
