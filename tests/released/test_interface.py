"""A program or a command line written for any release still means the same."""

import json
import pickle
import pkgutil
from pathlib import Path

import pytest
from packaging.version import Version
from released import interface

# The changelog names these, each with its upgrade step: the version, the names and what changed.
ANNOUNCED = [
    ("0.2.0", ("SCPNet", "scpnet.SCPNet"), "changed the default of backbone"),
    ("0.3.0", ("DCSPE", "dcspe.DCSPE"), "changed the default of hidden_size"),
    ("0.3.0", ("linear_loss",), "lost weight_gradient"),
]


def recorded(file):
    return [
        pytest.param(name, entry, path.parent.name, id=f"{path.parent.name}-{name}")
        for path in sorted(Path(__file__).parent.glob(f"*/{file}"))
        for name, entry in json.loads(path.read_text()).items()
    ]


@pytest.mark.parametrize(("name", "released", "version"), recorded("names.json"))
def test_a_public_name_takes_the_same_calls(name, released, version):
    breaks = interface.name_breaks(released, interface.describe(pkgutil.resolve_name(name)))
    later = (x for x in ANNOUNCED if Version(x[0]) > Version(version))
    assert breaks == [change for _, names, change in later if name.partition(".")[2] in names]


@pytest.mark.parametrize(("name", "released", "version"), recorded("names.json"))
def test_a_pickled_reference_finds_the_public_name(name, released, version):
    """As in a stored `functools.partial`, or a search that holds a metric as its scorer."""
    module, attribute = released["pickled_as"]
    assert pickle.loads(f"c{module}\n{attribute}\n.".encode()) is pkgutil.resolve_name(name)


@pytest.mark.parametrize(("command", "released", "version"), recorded("commands.json"))
def test_a_command_takes_the_same_arguments(command, released, version):
    assert interface.command_breaks(released, interface.describe_commands()[command]) == []


@pytest.mark.parametrize(
    ("later", "breaks"),
    [
        (lambda a, b=1, new=0, *, c=2, newer=0, **rest: 0, []),
        (lambda a=0, b=1, c=2: 0, []),
        (lambda a, *, c=2: 0, ["lost b"]),
        (lambda a, new=0, b=1, *, c=2: 0, ["reordered its parameters"]),
        (lambda a, *, b=1, c=2: 0, ["made b keyword_only"]),
        (lambda a, b, *, c=3: 0, ["changed the default of b", "changed the default of c"]),
        (lambda a, b=1, *, c=2, new: 0, ["requires the new new"]),
    ],
)
def test_only_a_compatible_signature_passes(later, breaks):
    released = interface.describe(lambda a, b=1, *, c=2: 0)
    assert interface.name_breaks(released, interface.describe(later)) == breaks


@pytest.mark.parametrize(
    ("change", "breaks"),
    [
        ({"flags": ["--set", "-s"], "name": "renamed"}, []),
        ({"flags": ["--put"]}, ["lost --set"]),
        ({"required": True}, ["requires --set"]),
        ({"repeats": False}, ["takes --set only once"]),
        ({"takes_value": False}, ["changed whether --set takes a value"]),
        ({"default": "1"}, ["changed the default of --set"]),
    ],
)
def test_only_a_compatible_flag_passes(change, breaks):
    flags = interface.describe_commands()["fastmlr train dcspe"]
    (released,) = (x for x in flags if x["flags"] == ["--set"])
    assert interface.command_breaks([released], [released | change]) == breaks
