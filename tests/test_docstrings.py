"""`help()` teaches every public name. `-k SPLCLoss` runs one name's tests, with its methods'."""

import doctest
import inspect
import re

import pytest
from released.interface import parameters_of, public_members, public_names

SECTION = re.compile(r"^(?:Args|Attributes):\n((?:(?: .*)?\n)*)", re.MULTILINE)
ENTRY = re.compile(r"^    (\*{0,2}\w[\w*, ]*?)(?: \(.*\))?:", re.MULTILINE)


def each_once(named):
    """What is exported twice goes by its shorter name."""
    names = {named[name]: name for name in sorted(named, key=len, reverse=True)}
    return {name: value for name, value in named.items() if names[value] == name}


NAMES = each_once(public_names())
MEMBERS = {
    f"{name}.{member_name}": member
    for name, value in NAMES.items()
    if inspect.isclass(value)
    for member_name, member in public_members(value).items()
    if not member_name.startswith("_")
}
EVERYTHING = NAMES | MEMBERS


def own_docstring(value):
    """Not `inspect.getdoc`, which would accept the text of a base class in torch."""
    return inspect.cleandoc(value.__doc__ or "")


def undescribed_arguments(value):
    """Those without an entry `name: ...` or `name, other: ...` under Args or Attributes."""
    entries = ENTRY.findall("".join(SECTION.findall(own_docstring(value) + "\n")))
    described = {"self", *re.findall(r"\w+", " ".join(entries))}
    arguments = () if isinstance(value, property) else parameters_of(value)
    return [name for name in arguments if name not in described]


def example_failures(name, docstring):
    example = doctest.DocTestParser().get_doctest(docstring, {"__name__": "example"}, name, None, 0)
    if not any(line.want for line in example.examples):
        return "there is no example that shows a result"
    report, flags = [], doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    doctest.DocTestRunner(verbose=False, optionflags=flags).run(example, out=report.append)
    return "".join(report)


@pytest.mark.parametrize("name", EVERYTHING)
def test_every_argument_is_described(name):
    assert own_docstring(EVERYTHING[name]), f"{name} has no docstring"
    assert undescribed_arguments(EVERYTHING[name]) == []


@pytest.mark.parametrize(
    "name", [*NAMES, *(name for name, x in MEMBERS.items() if ">>>" in own_docstring(x))]
)
def test_the_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if failures := example_failures(name, own_docstring(EVERYTHING[name])):
        pytest.fail(failures, pytrace=False)


def test_a_mention_in_passing_describes_no_argument():
    def function(a, b, c, d, **rest):
        """Adds c to d.

        Args:
            a, b: like c, but
                d: is no entry.
            **rest: anything.

        Returns:
            c: the sum.
        """

    assert undescribed_arguments(function) == ["c", "d"]


@pytest.mark.parametrize("text", ["Words.", ">>> x = 1", ">>> 1 + 1\n3", ">>> torch.ones(1)\n..."])
def test_a_missing_or_wrong_or_incomplete_example_fails(text):
    assert example_failures("name", text)
