"""An image tagger as one ONNX file that says how to use it."""

import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from fastmlr import __version__, store

if TYPE_CHECKING:
    from fastmlr.encoders.images.views import Preprocessing

_OPSET = 18
_MOST_BYTES = 2**31 - 2**26  # of weights: a protobuf holds 2 GB, the graph included


class _PixelsToScores(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, tagger: nn.Module, preprocessing: "Preprocessing") -> None:
        super().__init__()
        self.tagger = tagger
        self.register_buffer("mean", torch.tensor(preprocessing.mean, dtype=torch.float32))
        self.register_buffer("std", torch.tensor(preprocessing.std, dtype=torch.float32))

    def forward(self, pixels: Tensor) -> Tensor:
        images = (pixels.float() / 255 - self.mean) / self.std
        logits: Tensor = self.tagger(images.permute(0, 3, 1, 2).contiguous())
        return logits.sigmoid()


def write_tagger(
    path: Path,
    tagger: nn.Module,
    preprocessing: "Preprocessing",
    names: list[str],
    thresholds: list[float],
) -> None:
    """`tagger` is on the CPU, and gives logits for normalised images."""
    if path.suffix.lower() != ".onnx":  # a slip must not replace a photo or a model's own file
        raise ValueError(f"the file to write must end in .onnx, got {path}")
    if find_spec("onnxscript") is None:
        raise ImportError("export needs onnxscript: pip install 'fastmlr[vision]'")
    if (size := sum(x.nbytes for x in tagger.state_dict().values())) > _MOST_BYTES:
        raise ValueError(f"an ONNX file holds at most 2 GB, and this model has {size / 1e9:.1f} GB")
    store.prove_writable(path.parent)
    example = torch.zeros(2, preprocessing.size, preprocessing.size, 3, dtype=torch.uint8)
    try:
        with _quietly():
            program = torch.onnx.export(
                _PixelsToScores(tagger, preprocessing).eval(), (example,), opset_version=_OPSET,
                input_names=["pixels"], output_names=["scores"], dynamic_shapes=({0: "batch"},),
                verbose=False,
            )  # fmt: skip
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise ValueError(f"this model cannot be exported to ONNX: {cause:.300}") from error
    assert program is not None
    model = program.model
    if model.graph.inputs[0].shape == example.shape:  # the exporter settles for this in silence
        raise ValueError("this model cannot be exported to ONNX: its tower fixes the batch size")
    for node in model.graph.all_nodes():
        node.metadata_props.clear()  # tracebacks, with the paths of this machine
    steps = {
        "size": preprocessing.size,
        "resize": "shorter side, then centre crop" if preprocessing.authors else "whole image",
        "resize_filter": preprocessing.resize_filter,
    }
    described = {"class_names": names, "thresholds": thresholds, "preprocessing": steps}
    model.metadata_props.update({key: json.dumps(x) for key, x in described.items()})
    model.producer_name, model.producer_version = "fastmlr", __version__
    with store.replacing(path) as temporary:
        temporary.write_bytes(program.model_proto.SerializeToString())


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter remarks on its own workings, about which a user can do nothing."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
