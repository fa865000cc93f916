"""Builds the extension modules with ninja. setup.py uses it; run by itself, it builds in place.

Each instruction set is a module of its own, which keeps the linker from merging an AVX-512 copy of
an inline function into code that must run anywhere. CXX, CXXFLAGS, LDFLAGS, NVCC and MAX_JOBS are
honoured, and PRIVKERNELS_BUILD picks modules, as in "baseline,avx2" or "none". With no compiler,
and on Windows, none is built unless it is asked for.
"""

import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pybind11

INSTRUCTION_SETS = {"baseline": ""}
if platform.machine().lower() in ("x86_64", "amd64"):
    INSTRUCTION_SETS["avx2"] = "-mavx2 -mfma"
    INSTRUCTION_SETS["avx512"] = "-mavx512f -mavx512vl -mavx512dq -mavx512bw -mfma"

CXX = os.environ.get("CXX", "c++")
NVCC = shutil.which(os.environ.get("NVCC", "nvcc"))
COMMON = "-std=c++17 -fPIC -fvisibility=hidden -Wall -Wextra -Wno-psabi"
OPTIMISE = "-O3 -fno-math-errno -fno-trapping-math -ffp-contract=fast"
# Later cards compile the PTX. ops/_dispatch.py keeps earlier ones from the module.
CUDA = (
    "-std=c++17 -O3 -Xcompiler -fPIC,-fvisibility=hidden -gencode arch=compute_75,code=sm_75 "
    "-gencode arch=compute_80,code=sm_80 -gencode arch=compute_90,code=sm_90 "
    "-gencode arch=compute_80,code=compute_80"
)
if sys.platform == "darwin":  # the OpenMP runtime is the one that torch has loaded
    OPENMP, LINK = "-Xpreprocessor -fopenmp", "-undefined dynamic_lookup"
else:
    OPENMP = LINK = "-fopenmp"


def modules() -> dict[str, str]:
    """Target -> module name. "cuda-on-host" is the CUDA source under g++, for tests."""
    default = ",".join([*INSTRUCTION_SETS, *(["cuda"] if NVCC else [])])
    if sys.platform == "win32" or not shutil.which(shlex.split(CXX)[0]):
        default = "none"  # the package says so whenever it uses the reference code
    targets = [t for t in os.environ.get("PRIVKERNELS_BUILD", default).split(",") if t != "none"]
    return {
        t: "privkernels._cuda" if t.startswith("cuda") else f"privkernels._cpu_{t}" for t in targets
    }


def _escape(path: str | Path) -> str:
    return str(path).replace("$", "$$").replace(" ", "$ ").replace(":", "$:")


def _script(outputs: dict[str, str], temp: Path) -> str:
    lines = [
        f"builddir = {_escape(temp)}",
        "rule compile\n  command = $compiler $flags -MMD -MF $out.d -c $in -o $out",
        "  depfile = $out.d\n  deps = gcc",
        "rule link\n  command = $linker -shared $in $flags -o $out",
    ]

    def compiled(source: str, folder: str, flags: str, compiler: str | None = None) -> str:
        target = _escape(temp / folder / f"{Path(source).stem}.o")
        if compiler is None:
            compiler, flags = CXX, f"{COMMON} {flags} {os.environ.get('CXXFLAGS', '')}"
        step = f"build {target}: compile {source}\n  compiler = {compiler}\n  flags = {flags}"
        if step not in lines:
            lines.append(step)
        return target

    includes = (pybind11.get_include(), sysconfig.get_path("include"))
    binding = "-O2 " + " ".join(f"-isystem {shlex.quote(path)}" for path in includes)
    for target, output in outputs.items():
        linker, flags = CXX, f"{LINK} {os.environ.get('LDFLAGS', '')}"
        if target == "cuda":
            linker, flags = shlex.quote(NVCC or "nvcc"), "-cudart static"
            objects = [
                compiled("csrc/cuda/launch.cu", target, CUDA, linker),
                compiled("python/cuda_bindings.cpp", target, binding),
            ]
        elif target == "cuda-on-host":
            emulated = "-x c++ -O1 -Wno-unknown-pragmas -Itests/gpu/host"
            objects = [
                compiled("csrc/cuda/launch.cu", target, emulated),
                compiled("python/cuda_bindings.cpp", target, f"{binding} -DPK_CUDA_ON_HOST"),
            ]
        else:
            options = f"{OPTIMISE} {OPENMP} {INSTRUCTION_SETS[target]}"
            objects = [
                compiled(path.as_posix(), target, options)
                for path in sorted(Path("csrc/cpu").glob("*.cpp"))
            ]
            objects.append(compiled("python/bindings.cpp", "", binding))
        lines.append(
            f"build {_escape(output)}: link {' '.join(objects)}"
            f"\n  linker = {linker}\n  flags = {flags}"
        )
    return "\n".join(lines) + "\n"


def build(outputs: dict[str, str], temp: Path) -> None:
    """`outputs` maps each target to the path of its module."""
    if not shutil.which(shlex.split(CXX)[0]):
        raise SystemExit(f"privkernels needs GCC or Clang to build: {CXX} was not found")
    temp.mkdir(parents=True, exist_ok=True)
    (temp / "build.ninja").write_text(_script(outputs, temp))
    # Each compiler takes a few hundred MB, and ninja's default ignores CPU quotas.
    jobs = os.environ.get("MAX_JOBS", str(min(8, os.cpu_count() or 1)))
    ninja = ["ninja"] if shutil.which("ninja") else [sys.executable, "-m", "ninja"]
    if subprocess.run(
        [*ninja, "-f", str(temp / "build.ninja"), "-j", jobs], check=False
    ).returncode:
        hint = (
            f"; PRIVKERNELS_BUILD={','.join(INSTRUCTION_SETS)} leaves out CUDA"
            if "cuda" in outputs
            else ""
        )
        raise SystemExit(f"privkernels' kernels did not compile{hint}")


if __name__ == "__main__":
    suffix = sysconfig.get_config_var("EXT_SUFFIX")
    build(
        {t: name.replace(".", "/") + suffix for t, name in modules().items()},
        Path("build/in-place"),
    )
