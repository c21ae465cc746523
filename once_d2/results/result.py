"""What `Detector.detect` returns."""

import io
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from detectron2.structures import Instances
from PIL import Image

from once_d2.data.media.images import ImageLike, load_pil_image

from .drawing import draw_detections

if TYPE_CHECKING:
    import pandas
    import supervision

_PREVIEW_SIDE = 1024
_ROTATED_BOX_COLUMNS = ("center_x", "center_y", "length", "breadth", "angle")


class DetectionResult(Instances):
    """Detectron2 `Instances` that carry their class names. Indexing and `to` keep the names.

    Fields:
        pred_boxes, scores, pred_classes: always.
        class_scores: from `detect_objects`.
        pred_keypoints: if a class has landmarks.
        pred_masks, mask_areas, pred_rotated_boxes: with `masks=True`.
        track_ids: from a `Tracker`; -1 for a detection that belongs to no track.
    """

    _class_names: Sequence[str] = ()
    _image_file: str | bytes | None = None  # An absolute path, or the content of a JPEG preview.

    @classmethod
    def from_instances(
        cls, instances: Instances, class_names: Sequence[str], image_file: str | bytes | None = None
    ) -> Self:
        """`class_names` is what `pred_classes` indexes. `image_file` is from `create_image_reference`."""
        result = cls(instances.image_size, **instances.get_fields())
        result._class_names, result._image_file = tuple(class_names), image_file
        return result

    def __getitem__(self, index: Any) -> Self:
        return self.from_instances(super().__getitem__(index), self._class_names, self._image_file)

    def to(self, *args: Any, **kwargs: Any) -> Self:
        return self.from_instances(super().to(*args, **kwargs), self._class_names, self._image_file)

    @property
    def class_names(self) -> list[str]:
        """What `pred_classes` indexes: the detector's classes at the time of detection."""
        return list(self._class_names)

    @property
    def pred_class_names(self) -> list[str]:
        """The class name of each detection."""
        return [self._class_names[index] for index in self.pred_classes.tolist()]

    def count_by_class(self) -> dict[str, int]:
        """The number of detections of every class, including zeros."""
        counts = self.pred_classes.bincount(minlength=len(self._class_names)).tolist()
        return dict(zip(self._class_names, counts, strict=True))

    def draw(self, image: ImageLike | None = None) -> Image.Image:
        """A new image with boxes, captions, and any masks, landmarks and track ids.

        Args:
            image: by default the file that was searched, or a preview of at most 1,024 pixels of an image in memory.
        """
        if image is None:
            if self._image_file is None:
                raise ValueError("This result holds no image, as it comes from a stream. Call draw(image).")
            image = io.BytesIO(self._image_file) if isinstance(self._image_file, bytes) else self._image_file
        canvas, (height, width) = load_pil_image(image), self.image_size
        if abs(canvas.height * width - canvas.width * height) > width + height:
            raise ValueError(f"The image is {canvas.width}x{canvas.height}, but the result is for {width}x{height}.")
        return draw_detections(canvas.copy() if canvas is image else canvas, self.to("cpu"), self._class_names)

    def _repr_jpeg_(self) -> bytes | None:
        """Jupyter displays this."""
        return None if self._image_file is None else _encode_preview(self.draw())

    def to_dataframe(self) -> "pandas.DataFrame":
        """One row for each detection: class_name, score, x0, y0, x1, y1, and any track id and mask measurements."""
        import pandas

        result = self.to("cpu")
        columns = {"class_name": pandas.array(self.pred_class_names, "str"), "score": result.scores.numpy()}
        columns |= zip(("x0", "y0", "x1", "y1"), result.pred_boxes.tensor.numpy().T, strict=True)
        if self.has("track_ids"):
            columns["track_id"] = pandas.arrays.IntegerArray(result.track_ids.numpy(), result.track_ids.numpy() < 0)
        if self.has("pred_masks"):
            columns["area"] = result.mask_areas.numpy()
            columns |= zip(_ROTATED_BOX_COLUMNS, result.pred_rotated_boxes.tensor.numpy().T, strict=True)
        return pandas.DataFrame(columns)

    def to_supervision(self) -> "supervision.Detections":
        """With `data["class_name"]`, and any track ids and masks. Masks become a `supervision.CompactMask`."""
        import supervision

        result, masks = self.to("cpu"), None
        if self.has("pred_masks") and len(self):
            masks = supervision.CompactMask.from_crops(self.pred_masks.crops, self.pred_masks.offsets, self.image_size)
        return supervision.Detections(
            xyxy=result.pred_boxes.tensor.numpy().copy(),
            mask=masks,
            confidence=result.scores.numpy().copy(),
            class_id=result.pred_classes.numpy().copy(),
            tracker_id=result.track_ids.numpy().copy() if self.has("track_ids") else None,
            data={"class_name": np.array(self.pred_class_names, dtype=str)},
        )


def create_image_reference(source: ImageLike, decoded: Image.Image | None) -> str | bytes | None:
    """What a result keeps for `draw`: the path of `source`, or else a preview of `decoded`, if that is given.

    The pixels themselves would make a list of results as large as its images.
    """
    if isinstance(source, str | os.PathLike):
        return os.path.abspath(source)
    return None if decoded is None else _encode_preview(decoded)


def _encode_preview(image: Image.Image) -> bytes:
    factor = -(-max(image.size) // _PREVIEW_SIDE)
    (image.reduce(factor) if factor > 1 else image).save(buffer := io.BytesIO(), "JPEG", quality=90)
    return buffer.getvalue()
