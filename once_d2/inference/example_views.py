"""The views in which enrollment sees an image's boxes, and the exemplars that it stores of them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from once_d2.codes import ClassRecord, SupportSample
from once_d2.codes.descriptors import PIXELS, ImageMaps, cluster_image, count_context_cells, describe_boxes
from once_d2.codes.exemplars import Context, Example, ExampleTensors, Exemplars, Kind
from once_d2.data.examples import LabeledImage, compute_image_digest
from once_d2.modeling import ONCE, ExemplarHead
from once_d2.modeling.class_batch import ClassBatch
from once_d2.modeling.heads.exemplar.image_encoder import ImageFeatures
from once_d2.structures.box_ops import compute_object_sizes
from once_d2.structures.tiles import Tile, find_nearest_tile, make_tiles

from .predictor import Predictor

_CROP_AREA_FRACTION = 0.5  # An image that a box fills more than this is a crop of the object.
_MIN_CROP_CELLS = 4.0
_CROP_MARGIN_CELLS = 6


@dataclass(frozen=True)
class ExampleView:
    """One input of the backbone, made from an image or a part of it. The backbone runs on first use."""

    model: ONCE
    pixels: Tensor  # uint8 [3, h, w]
    boxes: dict[str, Tensor]  # By class: [K, 4] in cells of this view.
    indices: dict[str, list[int]]  # By class: which of the image's boxes those are.
    tile: Tile | None  # None for an augmented view.
    weight: float  # The views of one box share a weight of 1.

    @cached_property
    def features(self) -> Mapping[str, Tensor]:
        return self.model.extract_features(self.pixels)

    def make_support_sample(self, name: str) -> SupportSample:
        return SupportSample(self.pixels, lambda: self._cells, self.boxes[name], self.weight)

    def describe(self, example: Example, box: Tensor | None) -> Exemplars:
        """For the example's box [4] in cells. With None, the whole view is context."""
        maps, centroids, assignments = self._clusters
        boxes = assignments.new_zeros(1, 1, 4) if box is None else box[None, None]
        # The head is trained without the negatives' context.
        counts = count_context_cells(maps, assignments, boxes)[0] * (example.kind != "negative")
        tensors = ExampleTensors.encode(describe_boxes(maps, boxes)[0], Context(centroids, counts), torch.zeros(1, 4))
        return Exemplars((example,), tensors, tuple(self.model.backbone.output_shape()))

    def add_predicted_box(self, exemplars: Exemplars, box: Tensor) -> Exemplars:
        """Detect one positive example, whose box [4] is in cells, with a class of that example alone."""
        model, stride = self.model, self.model.code_space.stride
        if not (self.tile and model.solver.calibrates_boxes and isinstance(model.head, ExemplarHead)):
            return exemplars
        parameters = model.solver.solve_class("an example", ClassRecord("ridge", 1, {}, exemplars=exemplars))
        batch = ClassBatch.stack([parameters], model.device)
        inputs = batch.make_inputs(self.tile.get_scale(stride), None)
        predicted = model.head.predict_example_box(self._encoded_image, model.code_space, batch.codes, inputs, box)
        if predicted is None:
            return exemplars
        predicted_boxes = self.tile.to_image(stride * predicted[None]).cpu()
        return replace(exemplars, tensors=replace(exemplars.tensors, predicted_boxes=predicted_boxes))

    @cached_property
    def _encoded_image(self) -> ImageFeatures:
        assert isinstance(self.model.head, ExemplarHead)
        return self.model.head.image_encoder(self._clusters[0])

    @cached_property
    def _cells(self) -> Tensor:
        return self.model.code_space.get_cells(self.features)[0]

    @cached_property
    def _clusters(self) -> tuple[ImageMaps, Tensor, Tensor]:
        maps = ImageMaps.from_features({PIXELS: self.pixels[None] / 255, **self.features})
        return maps, *cluster_image(maps)


def make_views(predictor: Predictor, image: LabeledImage) -> Iterator[ExampleView]:
    """Each box is in one view at the scale for its size. Those in the whole image are in its augmented views too."""
    model, mapper = predictor.model, predictor.mapper
    (height, width), stride = image.pixels.shape[:2], model.code_space.stride
    whole = Tile((0, 0, width, height), mapper.compute_input_size(height, width)[::-1])
    by_tile: dict[Tile, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for name, boxes in image.boxes.items():
        for index, box in enumerate(torch.tensor(boxes)):
            by_tile[_select_tile(predictor, image.pixels, whole, box)][name].append(index)

    pil_image = Image.fromarray(image.pixels) if set(by_tile) - {whole} else None
    for tile, indices in by_tile.items():
        box_lists = [image.boxes[name][box_indices] for name, box_indices in indices.items()]
        view_count = mapper.views if tile == whole else 1
        for view in range(view_count):
            if pil_image and tile != whole:
                pixels, view_boxes = tile.crop(pil_image), [tile.from_image(torch.tensor(b)).float() for b in box_lists]
            else:
                pixels, view_boxes = mapper.map_with_boxes(image.pixels, box_lists, view)
            cell_boxes = {
                name: boxes.to(model.device) / stride for name, boxes in zip(indices, view_boxes, strict=True)
            }
            yield ExampleView(
                model, pixels.to(model.device), cell_boxes, indices, None if view else tile, 1 / view_count
            )


def describe_examples(
    view: ExampleView, image: LabeledImage, name: str, kind: Kind, stored_count: int
) -> dict[int, Exemplars]:
    """One class's boxes in `view`, by their index in `image`. Singly, so that none affects another's rounding."""
    exemplars, digest = {}, compute_image_digest(image.pixels)
    for index, box in zip(view.indices[name], view.boxes[name], strict=True):
        example = Example(kind, image.path, tuple(image.boxes[name][index].tolist()), image.size, digest)
        exemplars[index] = view.describe(example, box)
        if kind == "positive" and index >= len(image.boxes[name]) - stored_count:  # Earlier ones are only summarized.
            exemplars[index] = view.add_predicted_box(exemplars[index], box)
    return exemplars


def describe_unlabeled(view: ExampleView, image: LabeledImage) -> Exemplars:
    """Return an exemplar that has the whole of `view` as context, and no box."""
    return view.describe(Example("unlabelled", image.path, None, image.size), None)


def make_whole_view(predictor: Predictor, pixels: np.ndarray) -> ExampleView:
    """Return the view of a whole uint8 image [H, W, 3], with no boxes."""
    return ExampleView(predictor.model, predictor.mapper(pixels)["image"].to(predictor.model.device), {}, {}, None, 1.0)


def _select_tile(predictor: Predictor, pixels: np.ndarray, whole: Tile, box: Tensor) -> Tile:
    """It depends on this box alone, and not on the class's other examples."""
    model = predictor.model
    (width, height), stride, size = map(int, whole.box[2:]), model.code_space.stride, compute_object_sizes(box).item()
    scale = predictor.scale_policy.select_scale(size, whole.get_scale(stride), height, width)
    if model.head.uses_exemplars and (box[2:] - box[:2]).prod() > _CROP_AREA_FRACTION * height * width:
        # Enlarging a small crop to a full input would show the object far larger than in any image that is searched.
        scale = min(predictor.mapper.pixels_per_cell, size / _MIN_CROP_CELLS)
        return _make_padded_tile(pixels, scale, stride) if scale > whole.get_scale(stride) else whole
    return find_nearest_tile(make_tiles(height, width, scale, stride), box) if scale else whole


def _make_padded_tile(pixels: np.ndarray, scale: float, stride: int) -> Tile:
    """The image [H, W, 3] at `scale`, in a margin of its border's median color, which stands in for the surround."""
    sides = np.array(pixels.shape[1::-1])
    cells = np.ceil(sides / scale).astype(int) + 2 * _CROP_MARGIN_CELLS
    (x0, y0), (x1, y1) = ((sides + sign * cells * scale) / 2 for sign in (-1, 1))
    fill = np.median(np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]]), 0).astype(int)
    return Tile((x0, y0, x1, y1), (stride * int(cells[0]), stride * int(cells[1])), tuple(fill.tolist()))
