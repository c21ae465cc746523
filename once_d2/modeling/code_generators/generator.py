"""Stage II's class code generator (the paper's equation 3)."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from detectron2.config import CfgNode, configurable
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import roi_align

from once_d2.codes import CODE_SOURCE_REGISTRY, ClassStatistics, CodeSource, FeatureStatistics, SupportSample
from once_d2.codes.filters import CENTER_LAYOUT
from once_d2.codes.source import StageOneModel

from ..backbone.resnet import ResNetEncoder
from ..heads.linear.code import NUM_FILTERS, scale_residuals

_CROP_BATCH_SIZE = 32  # Bounds memory in enrollment.


@CODE_SOURCE_REGISTRY.register()
class Generator(CodeSource):
    """Crops each box, encodes it, pools globally, and maps that linearly to a code. A class's code is their mean.

    The mean commutes with the linear map, so the statistics are the sum of the pooled vectors.
    """

    code_layout = CENTER_LAYOUT
    pixel_mean: Tensor
    pixel_std: Tensor

    @configurable
    def __init__(
        self,
        *,
        encoder: ResNetEncoder,
        channels: int,
        crop_size: int,
        semantic_gain: float,
        pixel_mean: Sequence[float],
        pixel_std: Sequence[float],
    ):
        super().__init__()
        self.encoder = encoder
        self.crop_size = crop_size
        self.semantic_gain = semantic_gain
        self.shared = nn.Parameter(torch.zeros(NUM_FILTERS, channels + 1))
        self.to_code = nn.Parameter(torch.zeros(NUM_FILTERS, channels + 1, encoder.channels))
        self.register_buffer("pixel_mean", torch.tensor(pixel_mean).view(-1, 1, 1), persistent=False)
        self.register_buffer("pixel_std", torch.tensor(pixel_std).view(-1, 1, 1), persistent=False)
        self.encoder.eval()

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        return {
            "encoder": ResNetEncoder(cfg),
            "channels": cfg.MODEL.ONCE.LINEAR_HEAD.CHANNELS,
            "crop_size": cfg.MODEL.ONCE.GENERATOR.CROP_SIZE,
            "semantic_gain": cfg.MODEL.ONCE.GENERATOR.SEMANTIC_GAIN,
            "pixel_mean": cfg.MODEL.PIXEL_MEAN,
            "pixel_std": cfg.MODEL.PIXEL_STD,
        }

    def train(self, mode: bool = True) -> Self:
        # BatchNorm keeps its statistics: a box's code must not depend on the boxes beside it in a batch.
        super().train(mode).encoder.eval()
        return self

    @torch.no_grad()
    def start_from(self, model: StageOneModel) -> None:
        """Copy the extractor's encoder. Initially every box gives the mean base code plus its semantic channels."""
        self.encoder.load_state_dict(model.backbone.encoder.state_dict())
        self.shared.copy_(model.stack_base_codes().mean(0))
        axes = self.encoder.semantic_axes
        self.to_code[0, -1 - len(axes) : -1] = self.semantic_gain * axes

    def get_statistics_weights(self, backbone: nn.Module) -> list[Tensor]:
        return [torch.tensor(self.crop_size), *(p for key, p in self.encoder.state_dict().items() if "trunk." in key)]

    def observe(self, sample: SupportSample, space: FeatureStatistics) -> ClassStatistics:
        return self.compute_batch_statistics([sample], space)[0]

    def compute_batch_statistics(
        self, samples: Sequence[SupportSample], space: FeatureStatistics
    ) -> list[ClassStatistics]:
        crops = torch.cat(
            [roi_align(o.image[None].float(), [o.boxes], self.crop_size, space.stride, aligned=True) for o in samples]
        )
        parts = [self.encoder((part - self.pixel_mean) / self.pixel_std) for part in crops.split(_CROP_BATCH_SIZE)]
        pooled = F.normalize(torch.cat([part.float().mean((2, 3)) for part in parts]))
        return [
            {"pooled_sum": vectors.sum(0), "pooled_count": torch.tensor(len(vectors), device=vectors.device)}
            for vectors in pooled.split([len(sample.boxes) for sample in samples])
        ]

    def merge(self, earlier: ClassStatistics, later: ClassStatistics) -> ClassStatistics:
        return {key: earlier[key] + later[key] for key in earlier}

    def solve(self, statistics: ClassStatistics, space: FeatureStatistics) -> Tensor:
        return self.shared + scale_residuals(self.to_code @ (statistics["pooled_sum"] / statistics["pooled_count"]))
