"""ONCE: the network with its losses, behind detectron2's model interface."""

import math
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any, Self

import torch
from detectron2.config import CfgNode, configurable
from detectron2.modeling import META_ARCH_REGISTRY, build_backbone
from detectron2.structures import Instances
from torch import Tensor

from once_d2.codes import ClassRecord, ClassStore, CodeSource, FeatureStatistics, build_code_source
from once_d2.codes.class_store import Classes

from .class_batch import ClassBatch, detect_in_tile, get_whole_tile, limit_low_scores, make_instances
from .class_solver import ClassSolver
from .code_generators.learned import LEARNED, LearnedCodes, learns_codes
from .concepts import ConceptBranch
from .heads.base import ONCE_HEAD_REGISTRY, OnceHead, make_empty_detections
from .network import Network
from .objectives import Batch, compute_episode_losses, compute_learned_code_losses
from .view_groups import compute_group_losses

_STAGE_ONE_PARTS = ("learned_codes.", "concept_branch.")


@META_ARCH_REGISTRY.register()
class ONCE(Network):
    @configurable
    def __init__(
        self,
        *,
        head: OnceHead,
        default_source: str,
        build_source: Callable[[str, str], CodeSource],
        calibrates_boxes: bool,
        freeze_backbone_and_head: bool,
        **network_arguments: Any,
    ):
        """`Network` and `ClassSolver` describe the other arguments.

        Args:
            freeze_backbone_and_head: in Stage II, train the code source alone. BatchNorm statistics are frozen too.
        """
        super().__init__(head=head, code_source=build_source(default_source, head.code_layout), **network_arguments)
        self.solver = ClassSolver(self, default_source, build_source, calibrates_boxes)
        self.code_book = ClassStore(self.code_space.fingerprint)
        self._base_classes: tuple[Mapping[str, ClassRecord], Classes] | None = None
        self._frozen = [self.backbone, head] if freeze_backbone_and_head else []
        for module in self._frozen:
            module.requires_grad_(False).eval()
        self.register_state_dict_pre_hook(_store_learned_codes)
        self.register_load_state_dict_post_hook(_finish_loading)

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        once, backbone = cfg.MODEL.ONCE, build_backbone(cfg)
        shapes = backbone.output_shape()
        channels, stride = shapes[once.CODE_FEATURE].channels, shapes[once.CODE_FEATURE].stride
        head = ONCE_HEAD_REGISTRY.get(once.HEAD)(cfg, shapes)
        learned_codes, concept_branch = None, None
        if learns_codes(cfg) and head.filters:
            learned_codes = LearnedCodes(cfg, head.filters)
            if once.LEARNED.CONCEPT_WEIGHT:
                concept_branch = ConceptBranch(cfg, learned_codes.names, head.filters)
        return {
            "backbone": backbone,
            "code_space": FeatureStatistics(
                backbone_name=backbone.identity,
                feature=once.CODE_FEATURE,
                channels=channels,
                stride=stride,
                filters=head.filters,
            ),
            "head": head,
            "default_source": once.CODE_SOURCE,
            "build_source": cache(partial(build_code_source, cfg)),
            "learned_codes": learned_codes,
            "concept_branch": concept_branch,
            "freeze_backbone_and_head": once.FREEZE_EXTRACTOR,
            "calibrates_boxes": once.BOX_STYLE,
            "pixel_mean": cfg.MODEL.PIXEL_MEAN,
            "pixel_std": cfg.MODEL.PIXEL_STD,
            "vis_period": cfg.VIS_PERIOD,
        }

    def train(self, mode: bool = True) -> Self:
        _store_learned_codes(self)
        self._base_classes = None
        super().train(mode)
        for module in self._frozen:
            module.eval()
        return self

    def forward(self, batched_inputs: Batch) -> dict[str, Tensor] | list[dict[str, Instances]]:
        """Losses in training mode, else one {"instances": Instances} for each image, as detectron2's models give.

        `objectives` describes training batches. In evaluation mode an input has "image" (RGB [3, H, W], 0 to 255) and,
        optionally, the "height" and "width" to scale the boxes to, and the solved "classes" to detect in place of the
        base classes. The image is searched once, as a whole; `inference.Predictor` adds tiling.
        """
        if not self.training:
            return [{"instances": self._detect_classes(inputs)} for inputs in batched_inputs]
        if "views" in batched_inputs[0]:
            return compute_group_losses(self, batched_inputs)
        if self.learned_codes:
            return compute_learned_code_losses(self, batched_inputs)
        return compute_episode_losses(self.solver, batched_inputs)

    def solve_base_classes(self) -> Classes:
        """The classes that the model was trained on. The result is cached until they or the mode change."""
        if not self._base_classes or self._base_classes[0] is not self.code_book.records:
            self._base_classes = self.code_book.records, self.solver.solve_classes(self.code_book.records)
        return self._base_classes[1]

    def stack_base_codes(self) -> Tensor:
        """[C, F, D + 1], in the order of `code_book.names`."""
        return torch.stack([each.code for each in self.solve_base_classes().values()])

    def _detect_classes(self, inputs: Mapping[str, Any]) -> Instances:
        classes = list((inputs["classes"] if "classes" in inputs else self.solve_base_classes()).values())
        tile, detections = get_whole_tile(inputs), make_empty_detections(self.pixel_mean)
        if classes:
            features, batch = self.extract_features(inputs["image"]), ClassBatch.stack(classes, self.device)
            detections = detect_in_tile(self, tile, features, batch, 0.0, tile.side)
        instances = make_instances(detections, classes, (int(tile.box[3]), int(tile.box[2])), 0.0)
        return limit_low_scores(instances, self.head.detections_per_class, math.inf)


def _store_learned_codes(model: ONCE, *_: Any) -> None:
    """In Stage I the base classes' records are copies of parameters, which each step makes stale."""
    if model.training and model.learned_codes:
        _set_base_class_codes(model)
        model.code_book.records = model.code_book.records | model.learned_codes.make_records()


@torch.no_grad()
def _set_base_class_codes(model: ONCE) -> None:
    records = model.learned_codes.make_records() if model.learned_codes else model.code_book.records
    if codes := [record.statistics["code"] for record in records.values() if record.source == LEARNED]:
        model.code_space.base_class_codes = torch.stack(codes).to(model.device)


def _finish_loading(model: ONCE, incompatible: Any) -> None:
    """When Stage II loads Stage I's weights, initialize the code source that they lack."""
    _set_base_class_codes(model)
    stage_one_keys = [key for key in incompatible.unexpected_keys if key.startswith(_STAGE_ONE_PARTS)]
    if model.training and stage_one_keys:
        model.code_source.start_from(model)
        incompatible.missing_keys[:] = [key for key in incompatible.missing_keys if not key.startswith("code_source.")]
        incompatible.unexpected_keys[:] = [key for key in incompatible.unexpected_keys if key not in stage_one_keys]
