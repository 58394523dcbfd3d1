"""Records the installed fastmlr's interface and stored objects in a folder named by its version.

At each release, with that release installed: `cd tests && python -m released.record`. The tests
here then hold every later version to it. A release's folder is never edited or recorded again.
"""

import contextlib
import json
import os
import pickle
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from released import commands, interface, objects, taggers
from scipy import sparse

import fastmlr

HERE = Path(__file__).parent
CASES = objects.MODULES | objects.ESTIMATORS | objects.RESULTS | taggers.TAGGERS


def plain(value):
    """As JSON holds it."""
    if isinstance(value, dict):
        return {str(key): plain(x) for key, x in value.items()}
    if isinstance(value, list | tuple):
        return [plain(x) for x in value]
    if sparse.issparse(value):
        return plain(value.toarray())
    if isinstance(value, np.ndarray | np.generic | torch.Tensor):
        return plain(value.tolist())
    return float(f"{value:.7g}") if isinstance(value, float) else value


def public_attributes(value):
    """Those of the instance, without what torch keeps in every module."""
    own = [*getattr(value, "__dict__", ()), *getattr(value, "_modules", ())]
    return sorted(name for name in own if not name.startswith("_"))


def write_json(path, entries):
    """An entry a line."""
    lines = (f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in entries.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def record_interface(folder):
    names = interface.public_names()
    # A pickle names a function or a class by the module that defines it, however private.
    described = {
        name: interface.describe(x) | {"pickled_as": [x.__module__, x.__qualname__]}
        for name, x in names.items()
    }
    write_json(folder / "names.json", described)
    write_json(folder / "commands.json", interface.describe_commands())


def record_objects(folder):
    inputs, expected = objects.draw_inputs(), {}
    np.savez_compressed(folder / "inputs.npz", **inputs)
    for part in ("pickles", "state-dicts"):
        (folder / part).mkdir()
    for name, case in CASES.items():
        torch.manual_seed(1)
        value = case.build(inputs)
        (folder / "pickles" / f"{name}.pickle").write_bytes(pickle.dumps(value))
        if case.has_state_dict:
            torch.save(value.state_dict(), folder / "state-dicts" / f"{name}.pt")
        results = plain(case.observe(value, inputs))
        expected[name] = {"attributes": public_attributes(value), "results": results}
        if name.removeprefix("SCPNet-") in taggers.RUNS or hasattr(value, "classes_"):
            value.save(folder / "models" / name)
    write_json(folder / "expected.json", expected)


def record_checkpoints(folder):
    """Interrupts each run once its first epoch is on disk."""
    replace = os.replace

    def replace_and_interrupt(source, target):
        replace(source, target)
        if Path(target).match("checkpoints/*/checkpoint.json"):  # and not its staging copy
            raise KeyboardInterrupt

    for run in taggers.RUNS:
        checkpoints = folder / "checkpoints" / f"SCPNet-{run}"
        with (
            mock.patch("os.replace", replace_and_interrupt),
            contextlib.suppress(KeyboardInterrupt),
        ):
            taggers.tagger(run).fit(taggers.photos(), taggers.photos(), checkpoint_dir=checkpoints)


def record_runs(folder):
    commands.write_files(objects.draw_inputs())
    expected = {}
    for file in commands.RUNS:
        commands.train(file, out := folder / "runs" / file)
        expected[file] = commands.observe(file, out)
    write_json(folder / "runs.json", expected)


def main():
    folder = HERE / fastmlr.__version__
    folder.mkdir()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        taggers.write_backbone_and_photos()
        record_interface(folder)
        record_objects(folder)
        record_checkpoints(folder)
        record_runs(folder)
    print(f"recorded {fastmlr.__file__} in {folder}")


if __name__ == "__main__":
    main()
