"""What the two trainers share, and what the commands may ask of them."""

import ast
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fastmlr._trainers import settings
from fastmlr._trainers.curves import Panel, draw_curves

COMMANDS = sorted((Path(__file__).parents[1] / "fastmlr" / "cli").glob("*.py"))


def private_uses(code):
    """Imports from inside a trainer, private attributes, and the ways around an attribute."""
    for node in ast.walk(ast.parse(code)):
        match node:
            case ast.Import() | ast.ImportFrom():
                paths = (f"{getattr(node, 'module', '')}.{x.name}" for x in node.names)
                yield from (x for x in paths if ".dcspe._" in x or ".scpnet._" in x)
            case ast.Attribute(attr=name) | ast.Call(args=[_, ast.Constant(str(name)), *_]):
                if name.startswith("_") and name not in ("__name__", "__version__"):
                    yield name
            case ast.Name("vars"):
                yield "vars"


def test_the_commands_use_only_public_methods():
    sources = {path.name: path.read_text("utf-8") for path in COMMANDS}
    on_trainers = {name: x for name, x in sources.items() if re.search("(?i)dcspe|scpnet", x)}
    assert on_trainers.keys() >= {"dcspe.py", "scpnet.py", "saved.py"}
    assert [(name, use) for name, code in on_trainers.items() for use in private_uses(code)] == []


@pytest.mark.parametrize(
    "code",
    [
        "from fastmlr.dcspe import _saving",
        "import fastmlr.scpnet._settings",
        "model._decoder",
        "model.__dict__.pop('x')",
        "getattr(model, '_fitted')",
        "vars(model)",
    ],
)
def test_a_private_use_would_be_seen(code):
    assert list(private_uses(code))


@dataclass
class Example:
    size: settings.Count
    crop: settings.PositiveShare | None
    folder: settings.Text | None


def test_checked_settings_are_plain_values():
    given = {"size": np.int64(3), "crop": np.float32(0.5), "folder": Path("runs")}
    checked = settings.checked(Example, given)
    assert [(x, type(x)) for x in checked.values()] == [(3, int), (0.5, float), ("runs", str)]
    assert settings.checked(Example, {"crop": None}) == {"crop": None}


@pytest.mark.parametrize(
    ("name", "value"),
    [("size", None), ("size", 0), ("size", True), ("size", 2**70), ("crop", 0), ("crop", 1.5),
     ("crop", float("nan")), ("folder", 3)],
)  # fmt: skip
def test_a_wrong_setting_is_named(name, value):
    with pytest.raises((TypeError, ValueError), match=f"^{name} must"):
        settings.checked(Example, {name: value})


def test_curves_have_a_panel_for_what_was_recorded(tmp_path):
    path, panels = tmp_path / "curves.png", [Panel(x, {x: x}) for x in ("loss", "map")]
    widths = []
    for last in ({"loss": 1.0, "map": 0.5}, {"loss": 1.0}):
        draw_curves([{"epoch": 1, "loss": 2.0}, {"epoch": 2} | last], panels, path)
        widths.append(Image.open(path).width)
    assert widths[0] == 2 * widths[1]
    path.unlink()
    draw_curves([], panels, path)
    assert not path.exists()
