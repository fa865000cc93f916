"""Builds the CPU kernels with ninja: one extension module per instruction set.

Separate modules keep the linker from merging an AVX-512 copy of an inline function into code that
must run anywhere. CXX, CXXFLAGS and LDFLAGS are honoured.
"""

import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import ninja
import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

INSTRUCTION_SETS = {"baseline": ""}
if platform.machine().lower() in ("x86_64", "amd64"):
    INSTRUCTION_SETS["avx2"] = "-mavx2 -mfma"
    INSTRUCTION_SETS["avx512"] = "-mavx512f -mavx512vl -mavx512dq -mavx512bw -mfma"

KERNELS = sorted(path.as_posix() for path in Path("csrc/cpu").glob("*.cpp"))
BINDINGS = "python/bindings.cpp"
COMMON = "-std=c++17 -fPIC -fvisibility=hidden -Wall -Wextra -Wno-psabi"
OPTIMISE = "-O3 -fno-math-errno -fno-trapping-math -ffp-contract=fast"
if sys.platform == "darwin":  # the OpenMP runtime is the one that torch has loaded
    OPENMP, LINK = "-Xpreprocessor -fopenmp", "-undefined dynamic_lookup"
else:
    OPENMP = LINK = "-fopenmp"


def escape(path: str | Path) -> str:
    return str(path).replace("$", "$$").replace(" ", "$ ").replace(":", "$:")


class NinjaBuild(build_ext):
    def build_extensions(self) -> None:
        compiler = os.environ.get("CXX", "c++")
        if not shutil.which(shlex.split(compiler)[0]):
            raise SystemExit(f"privkernels needs GCC or Clang to build: {compiler} was not found")
        temp = Path(self.build_temp)
        temp.mkdir(parents=True, exist_ok=True)
        script = temp / "build.ninja"
        script.write_text("\n".join(self.ninja_lines(compiler, temp)) + "\n")
        # Each compiler takes a few hundred MB, and ninja's default ignores CPU quotas.
        jobs = os.environ.get("MAX_JOBS", str(min(8, os.cpu_count() or 1)))
        program = shutil.which("ninja") or str(Path(ninja.BIN_DIR, "ninja"))
        subprocess.run([program, "-f", str(script), "-j", jobs], check=True)

    def ninja_lines(self, compiler: str, temp: Path) -> list[str]:
        includes = (pybind11.get_include(), sysconfig.get_path("include"))
        bindings = escape(temp / "bindings.o")
        lines = [
            f"builddir = {escape(temp)}",
            "rule compile",
            f"  command = {compiler} {COMMON} $flags {os.environ.get('CXXFLAGS', '')}"
            " -MMD -MF $out.d -c $in -o $out",
            "  depfile = $out.d",
            "  deps = gcc",
            "rule link",
            f"  command = {compiler} -shared $in {LINK} {os.environ.get('LDFLAGS', '')} -o $out",
            f"build {bindings}: compile {BINDINGS}",
            "  flags = -O2 " + " ".join(f"-isystem {shlex.quote(path)}" for path in includes),
        ]
        for extension in self.extensions:
            isa = extension.name.rpartition("_")[2]
            objects = [escape(temp / isa / f"{Path(source).stem}.o") for source in KERNELS]
            for source, target in zip(KERNELS, objects, strict=True):
                lines.append(f"build {target}: compile {source}")
                lines.append(f"  flags = {OPTIMISE} {OPENMP} {INSTRUCTION_SETS[isa]}")
            module = escape(self.get_ext_fullpath(extension.name))
            lines.append(f"build {module}: link {bindings} {' '.join(objects)}")
        return lines


setup(
    ext_modules=[
        Extension(f"privkernels._cpu_{isa}", [BINDINGS, *KERNELS])
        for isa in os.environ.get("PRIVKERNELS_BUILD", ",".join(INSTRUCTION_SETS)).split(",")
    ],
    cmdclass={"build_ext": NinjaBuild},
)
