"""Image-level classification, and its consistency with an image's boxes."""

from collections.abc import Sequence

import numpy as np
import timm
import torch
from detectron2.structures import Instances
from PIL import Image
from timm.data import ImageNetInfo, create_transform, resolve_model_data_config
from torch import Tensor

from once_d2.utils.precision import get_default_device

from .vocabulary import Vocabulary

_MIN_CONFIDENCE = 0.5
_MAX_ABSENT_PROB = 0.001
_DOMINANT_AREA = 0.5  # A fraction of the image. A classifier may miss a smaller object.


class ConceptClassifier:
    """An ImageNet-1k classifier from timm."""

    def __init__(self, name: str, vocabulary: Vocabulary):
        self.name = name
        self._model = timm.create_model(name, pretrained=True).to(get_default_device()).eval()
        self._preprocess = create_transform(**resolve_model_data_config(self._model) | {"crop_mode": "squash"})
        info = ImageNetInfo()
        if self._model.num_classes != info.num_classes():
            raise ValueError(f"{name} does not classify into ImageNet-1k's classes.")
        self._concept_names = [info.index_to_description(index).split(",")[0] for index in range(info.num_classes())]
        classes = torch.tensor([vocabulary.find_class(name, index) for index, name in enumerate(self._concept_names)])
        self._to_vocabulary = (classes[:, None] == torch.arange(len(vocabulary.class_names))).float()

    @torch.no_grad()
    def __call__(self, image: np.ndarray) -> tuple[dict[str, float], Tensor]:
        """For uint8 [H, W, 3]: top-5 concepts, and class probabilities [C], NaN where no concept maps to a class."""
        probabilities = (
            self._model(self._preprocess(Image.fromarray(image))[None].to(get_default_device()))[0].softmax(0).cpu()
        )
        concepts = {
            self._concept_names[index]: round(probabilities[index].item(), 4) for index in probabilities.topk(5).indices
        }
        return concepts, torch.where(self._to_vocabulary.any(0), probabilities @ self._to_vocabulary, torch.nan)


def get_rejection_reason(detections: Instances, probabilities: Tensor, class_names: Sequence[str]) -> str | None:
    """Return how `detections` contradict the classifier's class `probabilities` [C], or None if they do not."""
    for label in (probabilities >= _MIN_CONFIDENCE).nonzero()[:, 0].tolist():
        if label not in detections.pred_classes:
            return f"the classifier predicts {class_names[label]!r}, which has no box"
    dominant = detections[detections.pred_boxes.area() >= _DOMINANT_AREA * np.prod(detections.image_size)].pred_classes
    if (
        len(dominant)
        and probabilities.nan_to_num().max() < _MIN_CONFIDENCE
        and (probabilities[dominant] < _MAX_ABSENT_PROB).all()
    ):
        return f"a box of {class_names[dominant[0]]!r} covers the image, and the classifier does not predict that class"
    return None
