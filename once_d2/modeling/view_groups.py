"""The exemplar head's losses on a batch of view groups, in which each view is searched with the others' examples.

A group is a dict of tensors, for V views, S example boxes a view, C classes searched for in each view, J examples a
class and G targets. Boxes are x0, y0, x1, y1 in cells.

    views            uint8 [V, h, w, 3], RGB
    color_transforms [V, 3, 4]: affine maps of RGB from 0 to 1
    example_boxes    [V, S, 4]
    example_indices  [V, C, J], into the V * S example boxes; the positives come first, `MAX_POSITIVES` at most
    labels           [V, C, J]: 1 positive, -1 negative, 0 padding
    is_stored        [V, C, J]: false for a positive that only the code summarizes, as in a base class
    targets          [V, C, G, 4], padded with zeros; and `is_ignored` [V, C, G]
    size_errors      [V, C, 2]: the error to add to the expected log size, and the ambiguity that the prior states
    has_size_prior   [V, C]
    is_foreign       [V, C]: replace the class by the next group's, which is absent, if that is from another domain
    domain           []: equal for groups that may share classes
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from detectron2.structures import Boxes, Instances
from detectron2.utils import comm
from detectron2.utils.events import get_event_storage
from torch import Tensor

from once_d2.codes.descriptors import ImageMaps, cluster_image, count_context_cells, describe_boxes
from once_d2.codes.exemplars import Context, summarize_context, summarize_positives
from once_d2.codes.prototype import compute_object_mean
from once_d2.codes.sizes import compute_size_priors, sum_sizes
from once_d2.utils.precision import disable_autocast

from .heads.exemplar.exemplar_code import ExemplarCode, solve_exemplar_code
from .heads.exemplar.head import ExemplarHead, PairInputs
from .heads.exemplar.losses import PairTargets
from .network import Network
from .visualization import draw_heatmaps

MAX_POSITIVES = 16

_CLASS_KEYS = ("example_indices", "labels", "is_stored")


def compute_group_losses(model: Network, groups: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    """Return the exemplar head's losses by name."""
    assert isinstance(model.head, ExemplarHead)
    batch = _collate_groups(groups, model.device)
    maps = _extract_maps(model, batch["views"], batch["color_transforms"])
    codes, counts, priors, code = _solve_classes(model, model.head, maps, batch)
    pairs = model.head.make_pair_inputs(model.head.image_encoder(maps), model.code_space, codes, counts, priors)
    targets = PairTargets(batch["targets"].flatten(0, 1), batch["is_ignored"].flatten(0, 1))
    if model.vis_period and comm.is_main_process() and get_event_storage().iter % model.vis_period == 0:
        _log_heatmaps(model.head, pairs, code, batch["targets"][0], model.code_space.stride)
    return model.head.compute_pair_losses(pairs, code, targets)


def _collate_groups(groups: Sequence[Mapping[str, Tensor]], device: torch.device) -> dict[str, Tensor]:
    """One group with all the views, on `device`."""
    batch = {key: torch.stack([group[key].to(device, non_blocking=True) for group in groups]) for key in groups[0]}
    offsets = torch.arange(len(groups), device=device) * batch["example_boxes"].shape[1:3].numel()
    batch["example_indices"] = batch["example_indices"] + offsets.view(-1, 1, 1, 1)
    domains = batch.pop("domain")
    is_foreign = (batch["is_foreign"] & (domains != domains.roll(-1, 0)).view(-1, 1, 1))[..., None]
    batch |= {key: torch.where(is_foreign, batch[key].roll(-1, 0), batch[key]) for key in _CLASS_KEYS}
    batch["targets"] = batch["targets"] * ~is_foreign[..., None]
    return {key: values.flatten(0, 1) for key, values in batch.items()}


@torch.no_grad()
@disable_autocast
def _extract_maps(model: Network, views: Tensor, color_transforms: Tensor) -> ImageMaps:
    pixels = views.flatten(1, 2) / 255 @ color_transforms[:, :, :3].mT + color_transforms[:, None, :, 3]
    pixels = 255 * pixels.clamp(0, 1).view(views.shape).permute(0, 3, 1, 2)
    return ImageMaps.from_features(model.run_backbone((pixels - model.pixel_mean) / model.pixel_std))


@torch.no_grad()
@disable_autocast
def _solve_classes(
    model: Network, head: ExemplarHead, maps: ImageMaps, batch: Mapping[str, Tensor]
) -> tuple[Tensor, Tensor, Tensor, ExemplarCode]:
    """What enrollment would give: codes [V, C, 3, D + 1], example counts [P], size priors [P, 8], exemplar codes."""
    boxes, feature_stats = batch["example_boxes"], model.code_space
    indices, labels, is_stored = (batch[key].flatten(0, 1) for key in _CLASS_KEYS)
    descriptors = describe_boxes(maps, boxes).map_tensors(lambda values: values.flatten(0, 1))[indices]
    positives, is_positive = indices[:, :MAX_POSITIVES], labels[:, :MAX_POSITIVES] > 0
    centroids, assignments = cluster_image(maps)
    counts = count_context_cells(maps, assignments, boxes).flatten(0, 1)[positives] * is_positive[..., None]
    context = Context(centroids[positives // boxes.shape[1]].flatten(1, 2), counts.flatten(1)).merge_clusters()

    statistics = summarize_positives(descriptors, labels, feature_stats)
    statistics |= summarize_context(context, compute_object_mean(statistics).float(), feature_stats)
    codes = model.code_source.solve(statistics, feature_stats).unflatten(0, batch["labels"].shape[:2])

    size_sums = sum_sizes(boxes.flatten(0, 1)[positives], torch.ones_like(positives), is_positive)
    priors, errors = compute_size_priors(size_sums, 1.0, None), batch["size_errors"].flatten(0, 1)
    priors = torch.cat([priors[:, :3] + errors[:, :1], priors[:, 3:7], errors[:, 1:]], 1)
    priors = priors * batch["has_size_prior"].view(-1, 1)

    labels = labels * is_stored
    context = Context(context.centroids, context.counts * (labels > 0).any(1, keepdim=True))
    code = solve_exemplar_code(head.image_encoder.whitening, descriptors, labels, context)
    return codes, statistics["object_count"], priors, code


@torch.no_grad()
def _log_heatmaps(head: ExemplarHead, pairs: PairInputs, code: ExemplarCode, targets: Tensor, stride: int) -> None:
    """Of the first view, whose targets are [C, G, 4]."""
    with torch.autocast(targets.device.type, enabled=False):
        image_features = replace(
            pairs.image, neck=pairs.image.neck.float(), cell_features=pairs.image.cell_features.float()
        )
        pairs = replace(pairs, image=image_features)
        heatmaps = head.propose(pairs, code).logits[: len(targets)].sigmoid()
    image, (classes, indices) = 255 * pairs.image.maps.pixels[0], (targets[..., 2] > 0).nonzero().T
    ground_truth = Instances(image.shape[1:], gt_boxes=Boxes(targets[classes, indices] * stride), gt_classes=classes)
    get_event_storage().put_image(
        "heatmaps", draw_heatmaps(heatmaps, stride, ground_truth.to("cpu"), image.byte().cpu())
    )
