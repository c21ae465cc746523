"""The network. Importing this package registers its parts.

Shapes: B images; C classes; N boxes; H, W cells of the feature map; D feature channels; F filters in a code.
"""

from .backbone.dinov2 import FrozenDINOv2
from .backbone.levels_neck import LevelsNeck
from .backbone.resnet_deconv import ResNetDeconv
from .code_generators.generator import Generator
from .heads.base import ONCE_HEAD_REGISTRY, OnceHead
from .heads.exemplar.head import ExemplarHead
from .heads.grid.head import GridHead
from .heads.linear.head import LinearHead
from .meta_arch import ONCE

__all__ = [
    "ONCE",
    "ONCE_HEAD_REGISTRY",
    "ExemplarHead",
    "FrozenDINOv2",
    "Generator",
    "GridHead",
    "LevelsNeck",
    "LinearHead",
    "OnceHead",
    "ResNetDeconv",
]
