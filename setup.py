import runpy
from importlib.util import find_spec
from pathlib import Path

from setuptools import setup

if find_spec("torch") is None:
    raise SystemExit(
        "torch_ops compiles against the torch that you have installed. Install torch, setuptools "
        "and ninja, then run: pip install --no-build-isolation ."
    )

build = runpy.run_path("torch_ops/_build.py")
setup(
    ext_modules=build["extensions"](Path("csrc")),
    cmdclass={"build_ext": build["BuildExtension"]},
)
