"""The parts of the network, and feature extraction. `meta_arch.ONCE` adds the losses and detectron2's interface."""

from collections.abc import Sequence

import torch
from detectron2.modeling import Backbone
from detectron2.structures import ImageList
from torch import Tensor, nn

from once_d2.codes import CodeSource, FeatureStatistics
from once_d2.codes.descriptors import PIXELS

from .code_generators.learned import LearnedCodes
from .concepts import ConceptBranch
from .heads.base import OnceHead


class Network(nn.Module):
    pixel_mean: Tensor
    pixel_std: Tensor

    def __init__(
        self,
        *,
        backbone: Backbone,
        code_space: FeatureStatistics,
        head: OnceHead,
        code_source: CodeSource,
        learned_codes: LearnedCodes | None,
        concept_branch: ConceptBranch | None,
        pixel_mean: Sequence[float],
        pixel_std: Sequence[float],
        vis_period: int,
    ):
        """
        Args:
            code_source: the default source. No other is trained or saved.
            learned_codes: in Stage I, the base classes' codes, which are trained in place of a source.
            concept_branch: an auxiliary classifier that is trained with `learned_codes`.
            vis_period: the number of iterations between heatmap images in the event storage; 0 writes none.
        """
        super().__init__()
        self.backbone = backbone
        self.code_space = code_space
        self.head = head
        head.extend_feature_statistics(code_space)
        self.code_source = code_source
        self.learned_codes = learned_codes
        self.concept_branch = concept_branch
        self.vis_period = vis_period
        self.register_buffer("pixel_mean", torch.tensor(pixel_mean).view(-1, 1, 1), persistent=False)
        self.register_buffer("pixel_std", torch.tensor(pixel_std).view(-1, 1, 1), persistent=False)

    @property
    def device(self) -> torch.device:
        return self.pixel_mean.device

    def extract_features(self, *images: Tensor) -> dict[str, Tensor]:
        """uint8 images [3, H, W] to backbone outputs [B, D, H / stride, W / stride], and `PIXELS` if used."""
        return self.run_backbone(self.preprocess(*images))

    def run_backbone(self, inputs: Tensor) -> dict[str, Tensor]:
        """`extract_features` for the result of `preprocess`."""
        pixels = {PIXELS: (inputs * self.pixel_std + self.pixel_mean) / 255} if self.head.uses_exemplars else {}
        return self.backbone(inputs) | pixels

    def preprocess(self, *images: Tensor) -> Tensor:
        """uint8 images [3, H, W] to the backbone's input [B, 3, H, W]."""
        normalized = [(image.to(self.device) - self.pixel_mean) / self.pixel_std for image in images]
        return ImageList.from_tensors(normalized, self.backbone.size_divisibility).tensor
