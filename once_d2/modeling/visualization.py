"""What TensorBoard shows of a training image."""

import torch
from detectron2.structures import Instances
from torch import Tensor
from torchvision.utils import draw_bounding_boxes


def draw_heatmaps(heatmaps: Tensor, stride: int, ground_truth: Instances, image: Tensor | None) -> Tensor:
    """Return uint8 [3, H, W]: `image`, if given, beside the maximum of `heatmaps` [C, h, w], with boxes on both."""
    height, width = ground_truth.image_size
    heat = heatmaps.float().amax(0).cpu().repeat_interleave(stride, 0).repeat_interleave(stride, 1)[:height, :width]
    black_red_yellow_white = (3 * heat - torch.arange(3)[:, None, None]).clamp(0, 1)
    panels = ([] if image is None else [image.cpu()]) + [(255 * black_red_yellow_white).byte()]
    if len(ground_truth):
        panels = [draw_bounding_boxes(panel, ground_truth.gt_boxes.tensor.cpu(), colors="cyan") for panel in panels]
    return torch.cat(panels, 2)
