"""Loading from the Hugging Face Hub: one commit of a repository, and none of its code."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def resolve(name: str, file: str) -> tuple[str, str]:
    """The repository of `NAME` or `NAME@revision`, and the commit at which it has `file`."""
    from huggingface_hub import hf_hub_download

    repository, _, revision = name.partition("@")
    # The Hub's cache keeps each commit's files in a folder of that name.
    path = hf_hub_download(repository, file, revision=revision or None)
    return repository, Path(path).parent.name


def pinned(name: str, commit: str | None) -> str:
    return name if commit is None else f"{name.partition('@')[0]}@{commit}"


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """No advice on token numbers that these towers never use, and no offer to run a model's code.

    With no time for an answer, transformers refuses the code, even where open_clip is the caller.
    """
    from transformers import dynamic_module_utils, logging

    level, seconds = logging.get_verbosity(), dynamic_module_utils.TIME_OUT_REMOTE_CODE
    logging.set_verbosity_error()
    dynamic_module_utils.TIME_OUT_REMOTE_CODE = 0
    try:
        yield
    finally:
        logging.set_verbosity(level)
        dynamic_module_utils.TIME_OUT_REMOTE_CODE = seconds
