"""Installs HEAD as users would, and runs each installation outside the checkout.

The sdist, the wheel and a git URL, each built with and without nvcc, take turns in one clean
environment that has no extras, and the oldest version of each dependency that pyproject.toml
allows. One wheel is built with the oldest build tools. The oldest `vision` extra is then added, and
the tests of all that uses those libraries run. Last, the wheel runs under the torch of the Python
that runs this script. It needs a package index, and stops at the first failure.
"""

import argparse
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
import tomllib
import venv
import zipfile
from collections.abc import Mapping
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
OLDEST_CMAKE = "cmake==3.24.*"
# `fastmlr check` covers the kernels' values, but not whether the oldest Triton compiles them.
LIBRARY_TESTS = (
    "data", "dcspe", "scpnet", "released", "test_cli.py", "test_metrics.py",
    "triton_kernels/test_compilation.py::test_every_configuration_compiles_well[90]",
)  # fmt: skip
DESCRIBE = """import torch, fastmlr.ops._runtime.routing as routing
from fastmlr.ops._runtime import cpu
assert cpu.THREADED, "torch's OpenMP was not found"
print(torch.__version__, routing.INSTALLED["cuda"], routing.__file__)
"""
DATA = {"FASTMLR_DATA": os.environ.get("FASTMLR_DATA", str(ROOT.parent / "shared" / "data"))}
Variables = Mapping[str, str]


def require(condition: object, message: str) -> None:
    if not condition:
        sys.exit(f"FAILED: {message}")


def run(*command: object, variables: Variables = os.environ, status: int = 0) -> str:
    """What the command prints, or on a `status` other than 0 what it complains of."""
    words = list(map(str, command))
    done = subprocess.run(words, env=variables, capture_output=True, text=True)
    require(done.returncode == status, f"{' '.join(words)}\n{done.stdout}{done.stderr}")
    return done.stderr if status else done.stdout


def oldest(requirements: list[str]) -> list[str]:
    require(all(">=" in x for x in requirements), f"no minimum for one of {requirements}")
    return [x.replace(">=", "==") for x in requirements]


def without_nvcc(scratch: Path) -> Variables:
    """Each folder of PATH that holds nvcc gives way to links to its other programs."""
    folders = list(map(Path, os.get_exec_path()))
    for number, folder in enumerate(folders):
        if (folder / "nvcc").exists():
            folders[number] = Path(tempfile.mkdtemp(dir=scratch))
            for program in folder.iterdir():
                if program.name != "nvcc":
                    (folders[number] / program.name).symlink_to(program)
    kept = {name: x for name, x in os.environ.items() if name not in ("CUDACXX", "CUDA_PATH")}
    return kept | {"PATH": os.pathsep.join(map(str, folders))}


def check_contents(wheel: Path, clone: Path, nvcc: bool) -> None:
    """The package's tracked files and the native modules, and nothing else."""
    tracked = run("git", "-C", clone, "ls-files", "fastmlr", "kernels").split()
    expected = {f"fastmlr/{name.removeprefix('fastmlr/')}" for name in tracked}
    modules = ("_cpu", "_cuda") if nvcc else ("_cpu",)
    expected |= {f"fastmlr/{name}{sysconfig.get_config_var('EXT_SUFFIX')}" for name in modules}
    with zipfile.ZipFile(wheel) as archive:
        found = {name for name in archive.namelist() if ".dist-info/" not in name}
    require(found == expected, f"the wheel lacks {expected - found}, and has {found - expected}")


def try_out(
    label: str, python: list[object], home: Path, nvcc: bool, variables: Variables = os.environ
) -> None:
    """`python` must import the installation under `home`. Only a wheel runs every check."""
    torch, cuda, file = run(*python, "-c", DESCRIBE, variables=variables).strip().split(maxsplit=2)
    require(Path(file).is_relative_to(home), f"{label}: {file} is not under {home}")
    require(cuda == str(nvcc), f"{label}: the CUDA module is {'missing' if nvcc else 'there'}")
    command = ["demo"] if label.startswith("wheel") else ["check", "sasc"]
    run(*python, "-m", "fastmlr", *command, variables=variables)
    print(f"{label}, torch {torch}: fastmlr {' '.join(command)} passed.", flush=True)


def check_installations(environment: Path, scratch: Path) -> None:
    python, fastmlr = environment / "bin" / "python", environment / "bin" / "fastmlr"
    pip = python, "-m", "pip"
    if not python.exists():
        venv.create(environment, with_pip=True)
    core = oldest(PROJECT["project"]["dependencies"])
    vision = oldest(PROJECT["project"]["optional-dependencies"]["vision"])
    run(*pip, "uninstall", "--yes", *(x.partition("==")[0] for x in vision))  # of an earlier run
    tools = *oldest(PROJECT["build-system"]["requires"]), OLDEST_CMAKE, "ninja", "build"
    run(*pip, "install", "--no-compile", *core, *tools)
    clone = scratch / "clone"
    run("git", "clone", ROOT, clone)
    run(python, "-m", "build", "--sdist", "--outdir", scratch, clone)
    (sdist,) = scratch.glob("*.tar.gz")

    builds = {"without nvcc": (False, without_nvcc(scratch))}
    if shutil.which("nvcc"):
        builds["with nvcc"] = True, os.environ
    else:
        print("nvcc is not on PATH: the builds with it are not run.")
    for build, (nvcc, variables) in builds.items():
        began, out = time.monotonic(), scratch / build
        options = "--wheel", f"--outdir={out}", *([] if nvcc else ["--no-isolation"])
        run(python, "-m", "build", *options, clone, variables=variables)
        (wheel,) = out.glob("*.whl")
        check_contents(wheel, clone, nvcc)
        size, seconds = wheel.stat().st_size / 1e6, time.monotonic() - began
        print(f"The wheel {build} has {size:.1f} MB, and took {seconds:.0f} s.", flush=True)
        for name, source in {
            "wheel": wheel,
            "sdist": sdist,
            "git": f"git+{clone.as_uri()}",
        }.items():
            run(*pip, "uninstall", "--yes", "fastmlr")
            run(*pip, "install", "--no-cache-dir", source, variables=variables)
            try_out(f"{name} {build}", [python], environment, nvcc)

    run(fastmlr, "check", "--backend=triton", "--device=cpu", "--shape=n=9", "sasc")
    complaint = run(fastmlr, "train", "scpnet", "photos.txt", "--out", "model", status=2)
    require("fastmlr[vision]" in complaint, f"SCPNet does not say what to install: {complaint}")
    print("The Triton kernels run, and SCPNet says what to install.", flush=True)

    run(*pip, "install", "--no-compile", *core, *vision, "pytest")
    tests = [clone / "tests" / name for name in LIBRARY_TESTS]
    verdict = run(environment / "bin" / "pytest", "-qx", *tests, variables=os.environ | DATA)
    print(f"With {', '.join(core + vision)}: {verdict.splitlines()[-1]}", flush=True)

    # -S leaves out the import hook of an editable install, which would come before PYTHONPATH.
    site = scratch / "site"
    run(*pip, "install", "--no-deps", f"--target={site}", wheel)
    paths = {"PYTHONPATH": os.pathsep.join([str(site), sysconfig.get_path("purelib")])}
    try_out(f"wheel {build}", [sys.executable, "-S"], site, nvcc, os.environ | paths)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--environment", type=Path, help="keep the clean environment in this folder, for next time"
    )
    kept = parser.parse_args().environment
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder).resolve()
        environment = kept.resolve() if kept else scratch / "environment"
        os.chdir(scratch)
        check_installations(environment, scratch)


if __name__ == "__main__":
    main()
