"""The baseline: image-guided OWL-ViT B/32. It needs transformers."""

from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F
from torchvision.ops import batched_nms, box_convert, box_iou

from once_d2.utils.precision import get_default_device

_NAME = "google/owlvit-base-patch32"
_CANDIDATE_COUNT = 500


class OwlVit:
    def __init__(self, dtype: torch.dtype):
        from transformers import AutoImageProcessor, OwlViTForObjectDetection

        self._preprocess = AutoImageProcessor.from_pretrained(_NAME)
        self._model: Any = OwlViTForObjectDetection.from_pretrained(_NAME, dtype=dtype).eval()
        self._model.to(get_default_device())
        self._queries: dict[str, Tensor] = {}

    @torch.no_grad()
    def enroll(self, name: str, examples: Sequence[tuple[str, Any]]) -> None:
        """A class is the mean embedding of the predictions that fit its boxes best."""
        embeddings = []
        for path, boxes in examples:
            tokens, predicted = self._predict(path)
            best = box_iou(predicted.new_tensor(boxes), predicted).argmax(1)
            embeddings.append(F.normalize(self._model.class_predictor(tokens)[1][0, best], dim=-1))
        self._queries[name] = torch.cat(embeddings).mean(0)

    @torch.no_grad()
    def detect(self, path: str, threshold: float | None = None) -> Tensor:
        tokens, boxes = self._predict(path)
        logits = self._model.class_predictor(tokens, torch.stack([*self._queries.values()])[None])[0][0].float()
        scores, indices = logits.flatten().topk(_CANDIDATE_COUNT)
        locations, classes = torch.unravel_index(indices, logits.shape)
        return boxes[locations][batched_nms(boxes[locations], scores, classes, 0.5)].cpu()

    def _predict(self, path: str) -> tuple[Tensor, Tensor]:
        image = Image.open(path).convert("RGB")
        pixels = self._preprocess(image, return_tensors="pt").pixel_values.to(self._model.device, self._model.dtype)
        grid = self._model.image_embedder(pixels)[0]
        fractions = box_convert(self._model.box_predictor(grid.flatten(1, 2), grid)[0].float(), "cxcywh", "xyxy")
        return grid.flatten(1, 2), fractions * fractions.new_tensor(image.size * 2)
