import runpy
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

native = runpy.run_path("python/build_native.py")
MODULES = native["modules"]()


class NinjaBuild(build_ext):
    def build_extensions(self) -> None:
        outputs = {target: self.get_ext_fullpath(name) for target, name in MODULES.items()}
        native["build"](outputs, Path(self.build_temp))


setup(
    ext_modules=[Extension(name, sources=[]) for name in MODULES.values()],
    cmdclass={"build_ext": NinjaBuild},
)
