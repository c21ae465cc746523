"""From a training batch to losses.

A batch is a list of labeled images, as detectron2's loaders give, or of tasks:

    image   {"image": uint8 [3, H, W], "instances": `gt_boxes` in its pixels and `gt_classes`}, perhaps with "concepts"
    task    {"support": one entry for each class to detect, "queries": images whose `gt_classes` index that list}

A class's support is a list of (image, boxes [K, 4] in its pixels), or else ready statistics. A query may have cached
"features" ([1, D, H, W] by name) in place of its image. `view_groups` describes a third kind of batch.
"""

from collections.abc import Mapping, Sequence
from functools import cache, reduce
from typing import Any

import torch
from detectron2.structures import Instances
from detectron2.utils import comm
from detectron2.utils.events import get_event_storage
from torch import Tensor

from once_d2.codes import ClassStatistics, SupportSample

from .class_solver import ClassSolver
from .network import Network
from .visualization import draw_heatmaps

Batch = list[dict[str, Any]]

_CLASSES_PER_IMAGE_BATCH = 3


def get_queries(batch: Batch) -> Batch:
    """Return the images of `batch`, with each task replaced by its queries."""
    return [query for entry in batch for query in entry.get("queries", [entry])]


def compute_learned_code_losses(model: Network, images: Batch) -> dict[str, Tensor]:
    """Stage I: every image is searched for every base class."""
    assert model.learned_codes is not None
    features = _get_features(model, images)
    codes, held_out = model.learned_codes().expand(len(images), -1, -1, -1), model.learned_codes.held_out
    targets = [image["instances"].to(model.device) for image in images]
    _log_heatmaps(model, images[0], features, codes)

    def compute_class_losses(class_mask: Tensor, features: Mapping[str, Tensor]) -> dict[str, Tensor]:
        class_targets = [select_class_targets(each, class_mask.nonzero()[:, 0]) for each in targets]
        fraction = max(sum(map(len, class_targets)), 1) / max(sum(map(len, targets)), 1)
        return {
            name: fraction * loss
            for name, loss in _compute_head_losses(model, features, codes[:, class_mask], class_targets).items()
        }

    losses = compute_class_losses(~held_out, features)
    if held_out.any():
        held_out_losses = compute_class_losses(held_out, {name: maps.detach() for name, maps in features.items()})
        losses["loss_held_out"] = (
            held_out_losses["loss_heatmap"] + held_out_losses["loss_size"]
        )  # Not the offsets, which are shared.
    if model.concept_branch:
        losses["loss_concepts"] = model.concept_branch(model.code_space.get_cells(features), images)
    return losses


def compute_episode_losses(solver: ClassSolver, batch: Batch) -> dict[str, Tensor]:
    """Each query is searched for its task's classes, with codes made from that task's support alone."""
    model = solver.network
    tasks = batch if "support" in batch[0] else [_make_task(model, batch)]
    queries = get_queries(tasks)
    features = _get_features(model, queries)
    task_codes = []
    for task in tasks:
        statistics = (
            task["support"]
            if isinstance(task["support"][0], dict)
            else _compute_support_statistics(model, task["support"])
        )
        task_codes += [torch.stack([solver.solve_code(solver.default_source, e) for e in statistics])] * len(
            task["queries"]
        )
    codes = torch.stack(task_codes)
    losses = _compute_head_losses(model, features, codes, [query["instances"].to(model.device) for query in queries])
    _log_heatmaps(model, queries[0], features, codes)  # Last, so that its dropout does not change the losses.
    return losses


def select_class_targets(ground_truth: Instances, classes: Tensor) -> Instances:
    """The boxes of `classes` [C], with `gt_classes` that index it. A class listed twice gets its boxes twice."""
    class_indices, boxes = (classes[:, None] == ground_truth.gt_classes).nonzero().T
    targets = ground_truth[boxes]
    targets.gt_classes = class_indices
    return targets


def _make_task(model: Network, images: Batch) -> dict[str, Any]:
    """Make an episode from a batch of plain images: a few classes each take their examples from one of them."""
    examples = {
        label: (image["image"], image["instances"].gt_boxes.tensor[image["instances"].gt_classes == label])
        for image in images
        for label in image["instances"].gt_classes.unique().tolist()
    }
    # The classes in most images, since only those can be detected in another image than their examples'.
    labels, counts = torch.cat([image["instances"].gt_classes.unique() for image in images]).unique(return_counts=True)
    target_classes = labels[counts.argsort(descending=True, stable=True)[:_CLASSES_PER_IMAGE_BATCH]]
    if not model.code_space.is_fitted:
        with torch.no_grad():
            model.code_space.fit([model.code_space.get_cells(_get_features(model, images))])
    return {
        "support": [[examples[label]] for label in target_classes.tolist()],
        "queries": [
            image | {"instances": select_class_targets(image["instances"], target_classes)} for image in images
        ],
    }


def _make_support_sample(model: Network, image: Tensor, boxes: Tensor) -> SupportSample:
    """For an image [3, H, W] and boxes [K, 4] in its pixels. The backbone runs on first use."""
    image, feature_stats = image.to(model.device), model.code_space
    get_cells = cache(lambda: feature_stats.get_cells(model.extract_features(image))[0])
    return SupportSample(image, get_cells, boxes.to(model.device) / feature_stats.stride)


def _compute_support_statistics(
    model: Network, support: Sequence[Sequence[tuple[Tensor, Tensor]]]
) -> list[ClassStatistics]:
    samples = [_make_support_sample(model, image, boxes) for examples in support for image, boxes in examples]
    per_sample = iter(model.code_source.compute_batch_statistics(samples, model.code_space))
    return [reduce(model.code_source.merge, [next(per_sample) for _ in examples]) for examples in support]


def _get_features(model: Network, queries: Batch) -> dict[str, Tensor]:
    if "features" not in queries[0]:
        return model.extract_features(*(query["image"] for query in queries))
    # Concatenated as [B, H, W, D] to stay channels-last, which is fastest downstream.
    concatenated = {
        name: torch.cat([query["features"][name].permute(0, 2, 3, 1) for query in queries])
        for name in queries[0]["features"]
    }
    return {name: cells.permute(0, 3, 1, 2).to(model.device) for name, cells in concatenated.items()}


def _compute_head_losses(
    model: Network, features: Mapping[str, Tensor], codes: Tensor, targets: Sequence[Instances]
) -> dict[str, Tensor]:
    with torch.autocast(model.device.type, enabled=False):  # Half precision cannot hold box coordinates.
        features = {name: maps.float() for name, maps in features.items()}
        return model.head.losses(features, model.code_space, codes, targets)


@torch.no_grad()
def _log_heatmaps(model: Network, query: dict[str, Any], features: Mapping[str, Tensor], codes: Tensor) -> None:
    if model.vis_period and comm.is_main_process() and (storage := get_event_storage()).iter % model.vis_period == 0:
        heatmaps = model.head.compute_heatmaps(
            {name: maps[:1] for name, maps in features.items()}, model.code_space, codes[:1]
        )
        visualization = draw_heatmaps(heatmaps[0], model.code_space.stride, query["instances"], query.get("image"))
        storage.put_image("heatmaps", visualization)
