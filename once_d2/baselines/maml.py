"""First-order MAML: meta-learns a network and an initial code for fine-tuning on new classes."""

from copy import deepcopy
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.modeling import META_ARCH_REGISTRY
from detectron2.structures import Boxes, Instances
from torch import Tensor

from once_d2.errors import ModelError
from once_d2.modeling import ONCE
from once_d2.modeling.code_generators.learned import LearnedCodes
from once_d2.modeling.objectives import Batch

from .fine_tuning import FineTuning
from .tuning import TuningOptions, fine_tune_model


@META_ARCH_REGISTRY.register()
class MAML(ONCE):
    """Trains on tasks, from Stage I's weights. The shared part of the learned codes initializes every new class."""

    learned_codes: LearnedCodes

    def __init__(self, cfg: CfgNode):
        super().__init__(cfg)
        self.inner_steps: int = cfg.MODEL.ONCE.EXTRA.MAML_INNER_STEPS
        self.inner_learning_rate: float = cfg.MODEL.ONCE.EXTRA.MAML_INNER_RATE
        self.learned_codes.own.requires_grad_(False)

    def forward(self, batched_inputs: Batch) -> Any:
        if not self.training or "support" not in batched_inputs[0]:
            return super().forward(batched_inputs)
        return {"loss_adapted": sum(map(self._compute_task_loss, batched_inputs)) / len(batched_inputs)}

    def _compute_task_loss(self, task: dict[str, Any]) -> Tensor:
        """The queries' loss after adapting to the support. Its gradient is the one at the adapted weights."""
        trained = {name: parameter for name, parameter in self.named_parameters() if parameter.requires_grad}
        adapted = deepcopy(self, {id(p): p for p in self.parameters() if not p.requires_grad})
        names = [str(class_index) for class_index in range(len(task["support"]))]
        initial_codes = self.learned_codes.shared.detach().expand(len(names), -1, -1)
        adapted.learned_codes, adapted.vis_period = LearnedCodes(names=names, codes=initial_codes), 0
        adapted.learned_codes.shared.requires_grad_(False)

        images = [
            _make_labeled_image(image, boxes, class_index)
            for class_index, examples in enumerate(task["support"])
            for image, boxes in examples
        ]
        steps = min(self.inner_steps, len(images))
        fine_tune_model(adapted, (images[step::steps] for step in range(steps)), self.inner_learning_rate)

        adapted.learned_codes.shared.requires_grad_(True)
        loss = torch.stack([*adapted(task["queries"]).values()]).sum()
        gradients = torch.autograd.grad(loss, [adapted.get_parameter(name) for name in trained], materialize_grads=True)
        surrogate_losses = (
            ((p - p.detach()) * gradient).sum() for p, gradient in zip(trained.values(), gradients, strict=True)
        )
        return loss.detach() + sum(surrogate_losses)


def _make_labeled_image(image: Tensor, boxes: Tensor, label: int) -> dict[str, Any]:
    classes = torch.full((len(boxes),), label)
    return {"image": image, "instances": Instances(image.shape[1:], gt_boxes=Boxes(boxes), gt_classes=classes)}


class MAMLFineTuning(FineTuning):
    """Fine-tuning from MAML's initialization. It has no base classes, since meta-training invalidates their codes."""

    def __init__(self, cfg: CfgNode, tuning: TuningOptions):
        super().__init__(cfg, tuning)
        if not isinstance(self.model, MAML):
            raise ModelError("The maml baseline needs a run of one of the configs named maml.")
        self._initial_code = self.model.learned_codes.shared.detach()
        self.classes = {}

    def get_initial_code(self) -> Tensor:
        return self._initial_code

    def load_base_dataset(self) -> Any:
        raise ModelError("MAML keeps no base classes, so it cannot be trained jointly with them.")
