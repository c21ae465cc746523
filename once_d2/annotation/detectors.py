"""Public detectors from Hugging Face, mapped to one vocabulary and one score scale."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
from detectron2.layers import batched_nms
from detectron2.structures import Boxes, Instances
from torch import Tensor
from torchvision.ops import box_convert

from once_d2.utils.precision import get_default_device

from .vocabulary import Vocabulary

_BOXES_PER_IMAGE = 100
_NMS_IOU = 0.6


class Labeler(ABC):
    name: str
    class_mask: Tensor  # bool [C]: the classes that it can detect
    default_threshold: float  # The raw score threshold that suits this detector on its own.

    @abstractmethod
    def predict(self, image: np.ndarray) -> tuple[Tensor, Tensor]:
        """For uint8 [H, W, 3]: boxes [N, 4] (center x, y, width, height, in fractions of the image), scores [N, C]."""

    @torch.no_grad()
    def __call__(self, image: np.ndarray) -> Instances:
        """Detect in uint8 [H, W, 3]. Boxes are in pixels, and scores are shifted to map `default_threshold` to 0.5."""
        height, width = image.shape[:2]
        relative_boxes, class_scores = (each.float().cpu() for each in self.predict(image))
        scores, indices = class_scores.flatten().topk(min(3 * _BOXES_PER_IMAGE, int(class_scores.count_nonzero())))
        box_indices, classes = indices // len(self.class_mask), indices % len(self.class_mask)
        boxes = Boxes(box_convert(relative_boxes[box_indices], "cxcywh", "xyxy") * torch.tensor([width, height] * 2))
        boxes.clip((height, width))
        shifted = (scores.logit(1e-6) - torch.tensor(self.default_threshold).logit()).sigmoid()
        detections = Instances((height, width), pred_boxes=boxes, scores=shifted, pred_classes=classes)
        detections = detections[boxes.nonempty()]
        kept = batched_nms(detections.pred_boxes.tensor, detections.scores, detections.pred_classes, _NMS_IOU)
        return detections[kept[:_BOXES_PER_IMAGE]]


class FixedClassLabeler(Labeler):
    """DETR: a softmax over its training classes and the background."""

    default_threshold = 0.9

    def __init__(self, name: str, vocabulary: Vocabulary):
        from transformers import AutoImageProcessor, AutoModelForObjectDetection

        self.name = name
        self._preprocess = AutoImageProcessor.from_pretrained(name)
        self._model = AutoModelForObjectDetection.from_pretrained(name).to(get_default_device()).eval()
        labels = self._model.config.id2label
        classes = torch.tensor([vocabulary.find_class(labels[index]) for index in range(len(labels))])
        self._to_vocabulary = (classes[:, None] == torch.arange(len(vocabulary.class_names))).float()
        self.class_mask = self._to_vocabulary.any(0)

    def predict(self, image: np.ndarray) -> tuple[Tensor, Tensor]:
        inputs = self._preprocess(image, return_tensors="pt", input_data_format="channels_last")
        outputs = self._model(**inputs.to(self._model.device))
        return outputs.pred_boxes[0], outputs.logits[0].softmax(-1)[:, :-1].cpu() @ self._to_vocabulary


class PromptedLabeler(Labeler):
    """OWL-ViT, prompted with each class name."""

    default_threshold = 0.2

    def __init__(self, name: str, vocabulary: Vocabulary):
        from transformers import AutoProcessor, OwlViTForObjectDetection

        self.name = name
        self.class_mask = torch.ones(len(vocabulary.class_names), dtype=torch.bool)
        self._preprocess = AutoProcessor.from_pretrained(name)
        self._model: Any = OwlViTForObjectDetection.from_pretrained(name).to(get_default_device()).eval()
        prompts = [f"a photo of a {class_name}" for class_name in vocabulary.class_names]
        tokens = self._preprocess.tokenizer(prompts, padding="max_length", truncation=True, return_tensors="pt")
        with torch.no_grad():  # The model's forward pass would encode the prompts again for every image.
            pooled = self._model.owlvit.text_model(**tokens.to(self._model.device)).pooler_output
            self._queries = self._model.owlvit.text_projection(pooled)

    def predict(self, image: np.ndarray) -> tuple[Tensor, Tensor]:
        pixels = self._preprocess.image_processor(
            image, return_tensors="pt", input_data_format="channels_last"
        ).pixel_values
        grid = self._model.image_embedder(pixels.to(self._model.device))[0]
        tokens = grid.flatten(1, 2)
        logits = self._model.class_predictor(tokens, self._queries[None])[0]
        return self._model.box_predictor(tokens, grid)[0], logits[0].sigmoid()


def load_labeler(name: str, vocabulary: Vocabulary) -> Labeler:
    """Load the DETR or OWL-ViT model `name` from Hugging Face."""
    from transformers import AutoConfig

    labeler_classes = {"detr": FixedClassLabeler, "owlvit": PromptedLabeler}
    model_type = AutoConfig.from_pretrained(name).model_type
    if model_type not in labeler_classes:
        raise ValueError(f"{name} is a {model_type} model; the supported types are {', '.join(labeler_classes)}.")
    return labeler_classes[model_type](name, vocabulary)
