"""Detection on a stream of images that keeps each result together with its image."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Literal

from PIL import Image

from .errors import LimitError
from .inference.snapshot import Snapshot
from .results.objects import merge_labels
from .results.result import DetectionResult

# One box for each label of an object, one box with all its labels, or one box with its best label.
LabelMode = Literal["separate", "merged", "best"]


def detect_stream[Key](
    snapshot: Snapshot,
    items: Iterable[tuple[Key, Image.Image]],
    threshold: float | None,
    label_mode: LabelMode,
    on_limit_error: Callable[[Key, LimitError], None] | None = None,
) -> Iterator[tuple[Key, Image.Image, DetectionResult]]:
    """Yield (key, image, result) for each (key, image), in order.

    Args:
        on_limit_error: called for an image that exceeds a limit, which is then skipped. By default the error is raised.
    """
    pending: deque[tuple[Key, Image.Image]] = deque()
    iterator, joint = iter(items), label_mode != "separate"

    def enqueue_images() -> Iterator[Image.Image]:
        for item in iterator:
            pending.append(item)
            yield item[1]

    def pop_item(result: DetectionResult) -> tuple[Key, Image.Image, DetectionResult]:
        if joint:
            result = merge_labels(result, len(snapshot.class_names))
        if label_mode == "best":
            result.remove("class_scores")
        return *pending.popleft(), result

    while True:
        try:
            yield from map(pop_item, snapshot.detect_each(enqueue_images(), threshold, joint=joint, progress=False))
            return
        except LimitError:
            if on_limit_error is None or not pending:
                raise
        while pending:  # The error may belong to any image of a batch.
            try:
                yield pop_item(snapshot.detect(pending[0][1], threshold, joint=joint))
            except LimitError as error:
                on_limit_error(pending.popleft()[0], error)
