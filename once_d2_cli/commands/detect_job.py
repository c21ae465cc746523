"""The state that `once detect` shares between its images and videos."""

import argparse
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from PIL import Image

from once_d2.detector import Detector
from once_d2.errors import ImageError
from once_d2.results.counts import Counts
from once_d2.results.result import DetectionResult
from once_d2.results.saving import OutputPaths

logger = logging.getLogger(__name__)

DRAWING_ERRORS = (OSError, ValueError)


class DetectionJob:
    def __init__(self, detector: Detector, args: argparse.Namespace, outputs: OutputPaths):
        self.detector, self.args, self.outputs = detector, args, outputs
        self.snapshot = detector.get_snapshot()
        self.class_names = self.snapshot.class_names
        self.model_name = Path(args.model).name
        self.image_counts: list[Counts] = []
        self.video_counts: list[Counts] = []
        self.frame_count = self.skipped_count = self.write_error_count = 0
        self._segmenter = detector.segmenter if args.masks else None

    def add_masks(self, result: DetectionResult, image: Image.Image) -> DetectionResult:
        """`result`, with masks if they were requested."""
        return self._segmenter.add_masks(result, image) if self._segmenter else result

    def skip_file(self, error: ImageError) -> None:
        logger.error("%s", error)
        self.skipped_count += 1

    @contextmanager
    def record_errors(self, path: Path, write_errors: tuple[type[Exception], ...] = (OSError,)) -> Iterator[None]:
        """Report a failure to read `path` or to write an output for it, and let the run continue."""
        try:
            yield
        except ImageError as error:
            self.skip_file(error)
        except write_errors as error:
            logger.error("Cannot write an output for %s: %s", path, error)
            self.write_error_count += 1
