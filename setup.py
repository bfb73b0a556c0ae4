import runpy
from importlib.util import find_spec
from pathlib import Path

from setuptools import setup

if find_spec("torch") is None:
    # An isolated build cannot see the user's torch, so the first import compiles instead.
    setup()
else:
    architectures = runpy.run_path("torch_ops/_machine.py")["buildable_architectures"]()
    build = runpy.run_path("torch_ops/_build.py")
    setup(
        ext_modules=[build[part](Path("csrc"), architectures) for part in ("library", "report")],
        cmdclass={"build_ext": build["BuildExtension"]},
    )
