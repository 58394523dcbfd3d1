"""Builds csrc/cuda for the host, against the emulator in host/."""

import os
import shutil
import subprocess
import sysconfig
from dataclasses import dataclass, field
from pathlib import Path

import pybind11

ROOT = Path(__file__).parents[2]
CSRC = ROOT / "csrc"
HOST = Path(__file__).parent / "host"
KERNEL_FILES = sorted(path.name for path in CSRC.rglob("*.cu"))
COMPILER = os.environ.get("CXX", "g++")

_FLAGS = ["-std=c++20", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing", "-march=native"]
_WARNINGS = ["-Wall", "-Wextra", "-Werror", "-Wno-unknown-pragmas", "-Wno-psabi"]


def run(*command):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout + result.stderr


def cuda_file(name, csrc=CSRC):
    (path,) = (csrc / "cuda").rglob(name)
    return path


def with_faults(folder, *faults):
    """A copy of csrc, with each (file, text, replacement) planted in it."""
    copy = shutil.copytree(CSRC, folder / "csrc")
    for name, text, replacement in faults:
        path = cuda_file(name, copy)
        source = path.read_text()
        assert source.count(text) == 1, f"{name} must hold {text!r} once"
        path.write_text(source.replace(text, replacement))
    return copy


def compile_for_host(source, folder, *flags, csrc=CSRC):
    target = folder / f"{source.parent.name}-{source.stem}.o"
    includes = f"-I{HOST}", f"-I{csrc}"
    run(COMPILER, *_FLAGS, *_WARNINGS, *includes, *flags, "-xc++", "-c", source, "-o", target)
    return target


def build_emulator(folder):
    # Sanitizers intercept memcpy, and would take the lanes' exchanges for races.
    flags = "-O3", "-fno-builtin", "-fno-tree-loop-distribute-patterns", "-fcf-protection=none"
    return [compile_for_host(HOST / name, folder, *flags) for name in ("fibers.cpp", "warp.cpp")]


@dataclass
class Build:
    """The kernels, compiled with `flags` and linked with `others`."""

    folder: Path
    flags: list[str]
    others: list[Path]
    csrc: Path = CSRC
    kernels: dict[str, Path] = field(default_factory=dict)

    def __post_init__(self):
        for name in set(KERNEL_FILES) - set(self.kernels):
            source = cuda_file(name, self.csrc)
            self.kernels[name] = compile_for_host(source, self.folder, *self.flags, csrc=self.csrc)
        self.path = self.folder / "linked"
        run(COMPILER, *self.flags, *self.kernels.values(), *self.others, "-o", self.path)

    def with_fault(self, folder, name, text, replacement):
        """Rebuilds only the kernel file `name`."""
        kept = {other: path for other, path in self.kernels.items() if other != name}
        csrc = with_faults(folder, (name, text, replacement))
        return Build(folder, self.flags, self.others, csrc, kept)


def build_module(folder, emulator):
    includes = pybind11.get_include(), sysconfig.get_path("include")
    flags = [f"-isystem{path}" for path in includes]
    flags += "-DFASTMLR_MODULE=_cuda", "-DFASTMLR_ANY_DEVICE"
    sources = CSRC / "common" / "call.cpp", *(CSRC / "cuda").rglob("binding.cpp")
    bindings = [compile_for_host(source, folder, *flags) for source in sources]
    return Build(folder, ["-O2", "-shared"], [*bindings, *emulator])


def build_driver(folder, emulator, sanitizers):
    flags = ["-Og", "-g1", f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all"]
    return Build(folder, flags, [compile_for_host(HOST / "driver.cpp", folder, *flags), *emulator])
