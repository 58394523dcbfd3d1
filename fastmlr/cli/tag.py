"""`tag`: photos' classes from their names alone."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer

import fastmlr
from fastmlr import store
from fastmlr.cli import answers, options
from fastmlr.terminal import progress_bar


def tag(
    photos: Annotated[list[Path], typer.Argument(metavar="PHOTOS...", help="Files or folders.")],
    classes: Annotated[
        str, typer.Option(metavar="FILE|a,b,c", help="A file with a name on each line, or names.")
    ],
    backbone: options.Backbone = None,
    device: options.Device = None,
    top: options.Top = None,
    threshold: options.Threshold = None,
    style: options.Format = "table",
    show: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Draw each photo with its tags' heat maps there."),
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Let --show replace pictures that are there.")
    ] = False,
) -> None:
    """Tag photos from class names alone, with no labels and no training."""
    from fastmlr.data.class_names import read_classes

    # A mistyped file must not become a class.
    if os.path.exists(classes) or classes.lower().endswith((".txt", ".json", ".csv", ".names")):
        names = read_classes(classes)
    else:
        names = [name.strip() for name in classes.split(",") if name.strip()]
    model = fastmlr.models.zero_shot(names, backbone=backbone, device=options.parse_device(device))
    files = answers.read(model, photos)
    sources = _sources(files[0][1]) if show else {}  # photos are always read as one data set
    pictures = _pictures(show, sources, overwrite) if show else {}
    found: list[answers.Answer] = []
    error = None
    try:
        found.extend(answers.answers_to(model, files, False, top=top, threshold=threshold))
    except ValueError as unreadable:  # a broken photo costs the others nothing
        error = unreadable
    finally:
        answers.print_answers(found, style)
    if show:
        _draw(model, found, sources, pictures)
    if error:
        raise error


def _sources(photos: "fastmlr.data.Dataset") -> dict[str, Path]:
    """Each photo's file, by the name that its answer has."""
    sources: dict[str, Path] = {}
    for name, photo in zip(map(str, photos.ids), photos.inputs, strict=True):
        if not isinstance(photo, str | os.PathLike):
            raise ValueError("--show needs photos that are files, got ones inside a data file")
        if sources.setdefault(name, Path(photo)) != Path(photo):
            raise ValueError(f"--show needs an id for each photo, got two with the id {name}")
    return sources


def _pictures(folder: Path, sources: dict[str, Path], overwrite: bool) -> dict[str, Path]:
    """Where each photo is drawn. Its folders below the common one keep equal names apart."""
    photos = {name: x.parent.resolve() / x.name for name, x in sources.items()}
    common = os.path.commonpath([x.parent for x in photos.values()])
    pictures = {name: folder / f"{x.relative_to(common)}.tags.jpg" for name, x in photos.items()}
    read = {x.resolve() for x in photos.values()}
    for picture in filter(os.path.lexists, pictures.values()):
        if picture.resolve() in read:
            raise ValueError(f"--show would replace {picture}, which this command reads")
        if not overwrite:
            raise ValueError(f"--show would replace {picture}; pass --overwrite, or another folder")
    store.prove_writable(folder)
    return pictures


def _draw(
    model: Any,
    found: list[answers.Answer],
    sources: dict[str, Path],
    pictures: dict[str, Path],
) -> None:
    from fastmlr.models.heat_maps import draw_heat_maps

    with progress_bar(transient=True) as bar:
        line = bar.add_task("drawing", total=len(found))
        for answer in found:
            name = answer["input"]
            draw_heat_maps(pictures[name], sources[name], answer["labels"], model.locate)
            bar.advance(line)
