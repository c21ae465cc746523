"""The guided model as ONNX. docs/guided.md describes the files."""

import torch
from torch import Tensor, nn

from once_d2.codes.box_calibration import BOX_CALIBRATION_DIM, calibrate_boxes
from once_d2.codes.class_store import Classes
from once_d2.codes.context import select_context_cells
from once_d2.codes.space import pool_boxes
from once_d2.modeling import ONCE
from once_d2.utils.dynamic_shapes import assume_nonempty
from once_d2.utils.onnx_export import export_onnx

from .guided.calibration import DEFAULT_SIMILARITIES
from .guided.features import compute_cell_class_scores, encode_image
from .guided.head import GuidedHead
from .guided.scores import ScoreCalibration
from .guided.sizes import NUM_SIZES, compute_scalar_priors, convert_size_sums


def export_guided_model(model: ONCE, classes: Classes) -> tuple[dict[str, bytes], dict[str, Tensor]]:
    """The graphs by file name, and the classes' inputs by their key in classes.npz."""
    side = model.backbone.size_divisibility
    generator = torch.Generator().manual_seed(0)
    image = {
        "image": torch.randint(256, (5 * side, 7 * side, 3), generator=generator, dtype=torch.uint8),
        "size": torch.tensor([70.0, 50.0]),
    }
    codes = torch.randn(2, model.head.num_filters, len(model.code_space.mean) + 1, generator=generator)
    class_inputs = {
        "codes": codes,
        "styles": torch.zeros(2, BOX_CALIBRATION_DIM),
        "matches": torch.tensor([DEFAULT_SIMILARITIES] * 2),
        "sizes": torch.ones(2, NUM_SIZES),
    }
    axes = {"image": {0: "height", 1: "width"}}
    files = {
        "detect.onnx": export_onnx(
            _DetectGraph(model),
            image | class_inputs | {"threshold": torch.tensor(0.0)},
            ["boxes", "scores", "classes"],
            axes | {name: {0: "C"} for name in class_inputs} | {n: {0: "N"} for n in ("boxes", "scores", "classes")},
        ),
        "enroll.onnx": export_onnx(
            _EnrollGraph(model),
            image | {"boxes": torch.tensor([[5.0, 5, 20, 20], [30, 10, 60, 40]])},
            ["objects", "context"],
            axes | {"boxes": {0: "K"}, "objects": {0: "K"}, "context": {0: "M"}},
        ),
    }
    rows = [
        (
            each.code,
            torch.zeros(BOX_CALIBRATION_DIM) if each.box_calibration is None else each.box_calibration,
            torch.tensor(each.head_state),
            convert_size_sums(each.size_sums),
        )
        for each in classes.values()
    ]
    return files, {
        key: torch.cat([example[:0], *(row[column][None] for row in rows)])
        for column, (key, example) in enumerate(class_inputs.items())
    }


class _Graph(nn.Module):
    def __init__(self, model: ONCE):
        super().__init__()
        self.backbone, self.head, self.feature_stats = model.backbone, model.head, model.code_space
        self.pixel_mean, self.pixel_std = model.pixel_mean, model.pixel_std
        self.eval()

    def extract_features(self, image: Tensor, size: Tensor) -> tuple[dict[str, Tensor], Tensor, Tensor]:
        """The features, their grid's extent as x, y, x, y, and the original's pixels for each cell on those axes."""
        features = self.backbone(((image.permute(2, 0, 1).float() - self.pixel_mean) / self.pixel_std)[None])
        ones = torch.ones_like(features[self.feature_stats.feature][0, 0])
        limits = torch.stack([ones[0].sum(), ones[:, 0].sum()]).repeat(2)
        return features, limits, size.repeat(2) / limits


class _DetectGraph(_Graph):
    head: GuidedHead

    def forward(
        self,
        image: Tensor,
        size: Tensor,
        codes: Tensor,
        box_calibrations: Tensor,
        similarities: Tensor,
        sizes: Tensor,
        threshold: Tensor,
    ) -> tuple[Tensor, ...]:
        features, limits, scale = self.extract_features(image, size)
        image_features = encode_image(self.head.image_cues, features, self.feature_stats)
        calibration = ScoreCalibration.from_class_scores(
            compute_cell_class_scores(image_features, self.feature_stats, codes), similarities
        )
        upper_bounds = calibration.get_upper_bounds()
        # The class with the highest bound always runs, since the networks cannot take an empty batch.
        labels = assume_nonempty(
            (upper_bounds >= threshold.clamp(min=1e-6).minimum(upper_bounds.max())).nonzero()[:, 0]
        )
        image_side = (size[0] * size[1]).sqrt()
        size_priors = compute_scalar_priors(sizes[labels], image_side, (scale[0] * scale[1]).sqrt())
        boxes, scores, classes = self.head.predict_boxes(
            image_features, self.feature_stats, codes[labels], calibration[labels], size_priors, limits, 0.0
        )
        scores, order = scores.sort(descending=True)
        classes = labels[classes[order]]
        boxes = calibrate_boxes(boxes[order] * scale, box_calibrations[classes], image_side)
        keep = (scores >= threshold) & (scores > 0)
        return boxes.clamp(min=0).minimum(size.repeat(2))[keep], scores[keep], classes[keep]


class _EnrollGraph(_Graph):
    def forward(self, image: Tensor, size: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
        features, _, scale = self.extract_features(image, size)
        cells = self.feature_stats.get_cells(features)[0]
        return pool_boxes(cells, boxes / scale), select_context_cells(cells, boxes / scale, self.feature_stats)
