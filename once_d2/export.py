"""Exporting a model to ONNX. docs/deployment.md and docs/guided.md describe the files."""

import io
import os
from dataclasses import fields
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from once_d2.codes.class_store import Classes

from . import model_zoo
from .codes import ClassRecord
from .codes.box_calibration import BOX_CALIBRATION_DIM, calibrate_boxes
from .codes.class_store import ClassParameters
from .codes.context import select_context_cells
from .codes.descriptors import PIXELS, Descriptors, ImageMaps
from .codes.sizes import compute_size_priors
from .codes.space import FeatureStatistics, pool_boxes
from .detector import Detector
from .errors import ModelError
from .legacy.export import export_guided_model
from .legacy.fallback import get_fallback_config, needs_fallback
from .legacy.guided.head import GuidedHead
from .modeling import ONCE, ExemplarHead
from .modeling.heads.exemplar.class_state import ClassState
from .modeling.heads.exemplar.exemplar_code import ExemplarCode, solve_exemplar_code
from .modeling.heads.exemplar.image_encoder import ImageFeatures
from .utils.files import write_atomically
from .utils.onnx_export import export_onnx

# The outputs of encode.onnx, with the names of their dynamic axes.
_FEATURE_AXES: dict[str, dict[int, str]] = {
    "pixels": {2: "height", 3: "width"},
    "cells": {2: "N"},
    "centered": {2: "N"},
    "whitened": {2: "N"},
    "norms": {2: "N"},
    "colors": {2: "N"},
    "gradients": {1: "gradient_rows", 2: "gradient_columns"},
    "neck": {2: "rows", 3: "columns"},
    "cell_features": {2: "rows", 3: "columns"},
    "code_directions": {1: "rows", 2: "columns"},
}


def export(
    model: str | os.PathLike,
    output_directory: str | os.PathLike,
    classes: str | os.PathLike | None = None,
    *,
    base_classes: bool = False,
) -> list[str]:
    """Write the ONNX graphs and classes.npz to `output_directory`, and return the files' names.

    If any class needs the model's fallback (see `legacy.fallback`), the fallback is exported, with all the classes.

    Args:
        model: a name in the model zoo, or a training run's directory.
        classes: a class file. Only classes.npz depends on it.
        base_classes: also include the classes that the model was trained on.
    """
    cfg = model_zoo.get_trained_config(model, "cpu")
    if cfg.MODEL.ONCE.HEAD not in (ExemplarHead.__name__, GuidedHead.__name__):
        raise ModelError(f"Only the DINOv2 models can be exported, and {model} has a {cfg.MODEL.ONCE.HEAD}.")
    cfg.MODEL.ONCE.PRECISION, cfg.MODEL.ONCE.RUNTIME = "fp32", "pytorch"
    detector = Detector(cfg, base_classes=base_classes)
    if classes:
        detector.load_classes(classes)
    records = detector.get_class_records()
    if cfg.MODEL.ONCE.FALLBACK_MODEL and any(map(needs_fallback, records.values())):
        detector = Detector(get_fallback_config(cfg))
        detector.replace_classes(records)
    is_guided = isinstance(detector.model.head, GuidedHead)
    files, arrays = (export_guided_model if is_guided else _export_exemplar_model)(
        detector.model, detector.get_snapshot().classes
    )
    space, mapper, archive = detector.model.code_space, detector.predictor.mapper, io.BytesIO()
    arrays |= {"mean": space.mean, "covariance": space.axes * space.variances @ space.axes.T}
    np.savez(
        archive,
        allow_pickle=False,
        names=np.array(detector.class_names, dtype=str),
        threshold=np.float32(detector.default_threshold),
        sizing=np.array([mapper.stride, mapper.pixels_per_cell, mapper.min_cells, mapper.max_cells]),
        **{key: value.numpy() for key, value in arrays.items()},
    )
    files["classes.npz"] = archive.getvalue()
    for name, content in files.items():
        write_atomically(Path(output_directory, name), content)
    return list(files)


@torch.no_grad()
def _export_exemplar_model(model: ONCE, classes: Classes) -> tuple[dict[str, bytes], dict[str, Tensor]]:
    """Return the graphs by file name, and the classes' inputs by their key in classes.npz."""
    encoder, detection, stride = _EncodeGraph(model), _DetectGraph(model), model.code_space.stride
    generator = torch.Generator().manual_seed(0)
    image = torch.randint(256, (11 * stride, 13 * stride, 3), generator=generator, dtype=torch.uint8)
    features, size = dict(zip(_FEATURE_AXES, encoder(image), strict=True)), torch.tensor([70.0, 50.0])
    code = torch.randn(model.head.num_filters, len(model.code_space.mean) + 1, generator=generator)
    default = _get_class_inputs(
        ClassParameters(
            ClassRecord("ridge", 1, {}), code, torch.zeros(3, 4).double(), detection.default_state, None, None
        )
    )
    example = default | _solve_repeated_code(detection.default_state, 5).flatten_fields()
    class_axes = {  # Those that depend on the number of examples.
        key: {axis: f"{key}_{axis}" for axis in range(value.ndim) if value.shape[axis] != default[key].shape[axis]}
        for key, value in example.items()
    }
    files = {
        "encode.onnx": export_onnx(
            encoder, {"image": image}, list(_FEATURE_AXES), _FEATURE_AXES | {"image": {0: "height", 1: "width"}}
        ),
        "detect.onnx": export_onnx(
            detection,
            features | {"size": size, "threshold": torch.tensor(0.0)} | example,
            ["boxes", "scores"],
            _FEATURE_AXES | class_axes | {"boxes": {0: "R"}, "scores": {0: "R"}},
        ),
        "enroll.onnx": export_onnx(
            _EnrollGraph(model.code_space),
            {
                "cells": features["cells"],
                "neck": features["neck"],
                "size": size,
                "boxes": torch.tensor([[5.0, 5, 20, 20], [30, 10, 60, 40]]),
            },
            ["objects", "context"],
            {key: _FEATURE_AXES[key] for key in ("cells", "neck")}
            | {"boxes": {0: "K"}, "objects": {0: "K"}, "context": {0: "M"}},
        ),
    }
    inputs = {str(index): _get_class_inputs(solved) for index, solved in enumerate(classes.values())}
    return files, {
        f"{prefix}/{key}": value
        for prefix, class_inputs in (inputs | {"default": default}).items()
        for key, value in class_inputs.items()
    }


def _solve_repeated_code(state: ClassState, example_count: int) -> ExemplarCode:
    """Return a code [1] with the shapes that `example_count` examples give, from a `state` that stores none."""
    descriptors, labels, context = state.decode()
    repeated = Descriptors.cat([descriptors] * example_count).map_tensors(lambda values: values[None])
    return solve_exemplar_code(state.whitening, repeated, labels.repeat(1, example_count), context)


def _get_class_inputs(solved: ClassParameters) -> dict[str, Tensor]:
    return {
        "code": solved.code,
        "example_count": torch.tensor([float(solved.record.examples)]),
        "size_sums": solved.size_sums,
        "style": torch.zeros(BOX_CALIBRATION_DIM) if solved.box_calibration is None else solved.box_calibration,
    } | solved.head_state.code.flatten_fields()


def _get_cell_size(neck: Tensor, size: Tensor) -> Tensor:
    """Return a cell's width, height, width and height [4], in pixels of the original image of `size` [2]."""
    ones = torch.ones_like(neck[0, 0])
    return (size / torch.stack([ones[0].sum(), ones[:, 0].sum()])).repeat(2)


class _EncodeGraph(nn.Module):
    def __init__(self, model: ONCE):
        super().__init__()
        assert isinstance(model.head, ExemplarHead)
        self.backbone, self.image_encoder = model.backbone, model.head.image_encoder
        self.pixel_mean, self.pixel_std = model.pixel_mean, model.pixel_std
        self.eval()

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        pixels = image.permute(2, 0, 1).float()[None]
        maps = ImageMaps.from_features(
            self.backbone((pixels - self.pixel_mean) / self.pixel_std) | {PIXELS: pixels / 255}
        )
        features = self.image_encoder(maps)
        return (
            maps.pixels,
            maps.cells,
            maps.centered,
            *(getattr(features, field.name) for field in fields(features)[1:]),
        )


class _DetectGraph(nn.Module):
    """For one class."""

    def __init__(self, model: ONCE):
        super().__init__()
        assert isinstance(model.head, ExemplarHead)
        self.head, self.space = model.head, model.code_space
        self.default_state = ClassState(self.head.image_encoder.whitening, None)
        self.eval()

    def forward(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        pixels, cells, centered, whitened, norms, colors, gradients, neck, *others = inputs[: len(_FEATURE_AXES)]
        size, threshold, code, example_count, size_sums, style, *code_tensors = inputs[len(_FEATURE_AXES) :]
        maps = ImageMaps(pixels, cells, centered, neck.shape[2], neck.shape[3])
        image, tensors = ImageFeatures(maps, whitened, norms, colors, gradients, neck, *others), iter(code_tensors)
        exemplar_code = self.default_state.code.map_tensors(lambda _: next(tensors))

        cell_size, image_side = _get_cell_size(neck, size), (size[0] * size[1]).sqrt()
        priors = compute_size_priors(size_sums[None], (cell_size[0] * cell_size[1]).sqrt(), image_side)
        pair = self.head.make_pair_inputs(image, self.space, code[None, None], example_count, priors)
        presence = self.head.presence_classifier(pair.summaries, pair.code_maps).sigmoid()
        boxes, scores = self.head.detect_class(pair, exemplar_code, presence, 0.0)
        boxes = calibrate_boxes(boxes * cell_size, style[None], image_side).clamp(min=0).minimum(size.repeat(2))
        keep = (scores >= threshold) & (presence >= self.head.options.presence_thresh)
        return boxes[keep], scores[keep]


class _EnrollGraph(nn.Module):
    def __init__(self, space: FeatureStatistics):
        super().__init__()
        self.space = space
        self.eval()

    def forward(self, cells: Tensor, neck: Tensor, size: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
        cells, boxes = (
            cells[0, -1].reshape(neck.shape[2], neck.shape[3], cells.shape[3]),
            boxes / _get_cell_size(neck, size),
        )
        return pool_boxes(cells, boxes), select_context_cells(cells, boxes, self.space)
