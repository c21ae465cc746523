"""Masks for boxes, from SAM 2. This module needs the `masks` extra."""

import math
import os
from collections import defaultdict
from typing import Any

import numpy as np
import shapely  # noqa: F401  # Otherwise its absence is reported only after the first masks are computed.
import torch
from detectron2.structures import Instances
from numpy.typing import ArrayLike
from PIL import Image
from scipy import ndimage
from torchvision.transforms.functional import normalize, to_tensor
from transformers import Sam2Config, Sam2Model

from .data.boxes import clip_boxes
from .data.media.images import ImageLike, load_pil_image
from .errors import LabelError, ModelError
from .results.masks import CroppedMasks
from .utils.precision import get_default_device
from .utils.progress import show_progress

DEFAULT_MODEL = "facebook/sam2.1-hiera-tiny"

_Rectangle = tuple[int, int, int, int]  # x0, y0, x1, y1 in whole pixels of the image.

_PIXEL_MEAN, _PIXEL_STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
_FEATURE_STRIDES = (4, 8, 16)
_INPUT_SIZE_DIVISOR = 256
_MIN_WINDOW_SIDE = 64
_MIN_WINDOW_RATIO = 5  # A window's side is the least power of two that is this many times the box's longer side.
_WINDOW_STRIDE_FRACTION = 0.7  # This leaves at least a quarter of a box's longer side between it and the window's edge.
_BOX_MARGIN_FRACTION = 0.1  # How far a mask may extend outside its box.
_MIN_PART_FRACTION = 0.1  # Of the area of the mask's largest connected part. Smaller parts are removed.
_BATCH_SIZE = 8


class Segmenter:
    """Each box is segmented in a window 5 to 10 times its size, or in the whole image if that is smaller.

    Windows lie on a fixed grid, so nearby boxes share one image encoding, and no mask depends on the other boxes.
    """

    def __init__(
        self,
        model: str | os.PathLike = DEFAULT_MODEL,
        *,
        device: str | torch.device | None = None,
        input_size: int = 512,
    ):
        """
        Args:
            model: a SAM 2 model on the Hugging Face hub, or a directory that holds one.
            device: by default CUDA if there is one, else the CPU.
            input_size: the side in pixels to which a window is resized. 1024 is more exact and takes 5 times as long.
        """
        if input_size <= 0 or input_size % _INPUT_SIZE_DIVISOR:
            raise ValueError(f"input_size must be a positive multiple of {_INPUT_SIZE_DIVISOR}, got {input_size}.")
        self._input_size = input_size
        try:
            # The published configs are of the video model, which contains the image model.
            config: Any = Sam2Config.from_dict(Sam2Config.get_config_dict(model)[0] | {"model_type": "sam2"})
            config.prompt_encoder_config.image_size = input_size
            config.vision_config.backbone_feature_sizes = [[input_size // stride] * 2 for stride in _FEATURE_STRIDES]
            loaded: Any = Sam2Model.from_pretrained(
                model, config=config, use_safetensors=True, output_loading_info=True
            )
        except OSError as error:
            raise ModelError(f"Cannot load the segmentation model {model}: {error}") from error
        self._model, loading_info = loaded
        if loading_info["missing_keys"]:
            raise ModelError(f"{model} is not a SAM 2 model: it lacks {len(loading_info['missing_keys'])} weights.")
        self._model.to(device or get_default_device()).eval()

    @torch.no_grad()
    def segment(self, image: ImageLike, boxes: ArrayLike) -> CroppedMasks:
        """One mask for each of boxes [N, 4] (x0, y0, x1, y1 in pixels of the upright image), in the same order.

        No mask is empty: where the model finds no object, the mask is the whole box.
        """
        decoded = load_pil_image(image)
        clipped = _validate_boxes(boxes, decoded.size)
        indices_by_window = defaultdict(list)
        for index, box in enumerate(clipped):
            indices_by_window[select_window(box, decoded.size)].append(index)
        crops, offsets = {}, np.zeros((len(clipped), 2), np.int64)
        for window, indices in show_progress(indices_by_window.items(), "Segmenting", "window"):
            embeddings = self._encode_window(decoded, window)
            for start in range(0, len(indices), _BATCH_SIZE):
                batch = indices[start : start + _BATCH_SIZE]
                for index, logits in zip(batch, self._predict_logits(embeddings, clipped[batch], window), strict=True):
                    crops[index], offsets[index] = _extract_mask(logits, clipped[index], window)
        return CroppedMasks([crops[index] for index in range(len(clipped))], offsets, (decoded.height, decoded.width))

    def add_masks[Result: Instances](self, result: Result, image: ImageLike) -> Result:
        """A copy of `image`'s detections with `pred_masks`, `mask_areas` and `pred_rotated_boxes`."""
        masks = self.segment(image, result.pred_boxes.tensor.cpu().numpy())
        if masks.image_size != tuple(result.image_size):
            raise ValueError(f"The image's size is {masks.image_size}, but the result's is {result.image_size}.")
        result = result[:]
        result.pred_masks, result.mask_areas = masks, masks.compute_areas()
        result.pred_rotated_boxes = masks.compute_rotated_boxes()
        return result

    def _encode_window(self, image: Image.Image, window: _Rectangle) -> list[torch.Tensor]:
        resized = image.resize((self._input_size,) * 2, Image.Resampling.BILINEAR, window)
        pixels = normalize(to_tensor(resized), _PIXEL_MEAN, _PIXEL_STD)
        return self._model.get_image_embeddings(pixels[None].to(self._model.device))

    def _predict_logits(self, embeddings: list[torch.Tensor], boxes: np.ndarray, window: _Rectangle) -> np.ndarray:
        """float32 [N, S, S], spanning the window."""
        prompts = torch.from_numpy(_to_window_fractions(boxes, window) * self._input_size).float()
        outputs = self._model(
            image_embeddings=embeddings, input_boxes=prompts[None].to(self._model.device), multimask_output=False
        )
        return outputs.pred_masks[0, :, 0].float().cpu().numpy()


def select_window(box: np.ndarray, image_size: tuple[int, int]) -> _Rectangle:
    """The part of an image of `image_size` (width, height) in which `box` (x0, y0, x1, y1) is segmented."""
    side = 2 ** math.ceil(math.log2(max(_MIN_WINDOW_RATIO * (box[2:] - box[:2]).max(), _MIN_WINDOW_SIDE)))
    size, stride = np.minimum(side, image_size), int(_WINDOW_STRIDE_FRACTION * side)
    corner = (np.rint((box[:2] + box[2:] - size) / 2 / stride) * stride).clip(0, image_size - size).astype(int)
    return (*corner.tolist(), *(corner + size).tolist())


def _validate_boxes(boxes: ArrayLike, image_size: tuple[int, int]) -> np.ndarray:
    array = np.asarray(boxes, np.float64)
    if array.size and (array.ndim != 2 or array.shape[1] != 4):
        raise LabelError(f"Expected boxes of shape [N, 4], got shape {list(array.shape)}.")
    array, (width, height) = array.reshape(-1, 4), image_size
    clipped = clip_boxes(array, height, width)
    for box in array[~(clipped[:, 2:] > clipped[:, :2]).all(1)]:
        raise LabelError(f"The box {box.tolist()} (x0, y0, x1, y1) has no area inside the {width}x{height} image.")
    return clipped


def _to_window_fractions(boxes: np.ndarray, window: _Rectangle) -> np.ndarray:
    return (boxes - np.tile(window[:2], 2)) / np.tile(np.subtract(window[2:], window[:2]), 2)


def _extract_mask(logits: np.ndarray, box: np.ndarray, window: _Rectangle) -> tuple[np.ndarray, np.ndarray]:
    """A bool crop at the image's resolution, and the x and y of its top-left pixel."""
    margin = _BOX_MARGIN_FRACTION * (box[2:] - box[:2])
    low = np.maximum(np.floor(box[:2] - margin), window[:2]).astype(int)
    high = np.minimum(np.ceil(box[2:] + margin), window[2:]).astype(int)
    region = _to_window_fractions(np.r_[low, high], window) * len(logits)
    resized = Image.fromarray(logits).resize(tuple((high - low).tolist()), Image.Resampling.BILINEAR, tuple(region))
    parts, part_count = ndimage.label(np.asarray(resized) > 0)
    if not part_count:
        low, high = np.floor(box[:2]).astype(int), np.ceil(box[2:]).astype(int)
        return np.ones((high - low)[::-1], bool), low
    areas = np.bincount(parts.ravel())
    areas[0] = 0
    mask = (areas >= _MIN_PART_FRACTION * areas.max())[parts]
    ((rows, columns),) = ndimage.find_objects(mask.view(np.uint8))
    return mask[rows, columns].copy(), low + [columns.start, rows.start]
