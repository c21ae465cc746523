"""The interface of code sources (the paper's class code generators), and their registry."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from detectron2.config import CfgNode
from detectron2.utils.registry import Registry
from torch import Tensor, nn

from once_d2.errors import LabelError, ModelError

from .moments import ClassStatistics
from .space import FeatureStatistics

CODE_SOURCE_REGISTRY = Registry("CODE_SOURCE")
CODE_SOURCE_REGISTRY.__doc__ = "CodeSource classes. Users choose one by its class name in lower case."

# A code layout: each filter gives about 0 on background and 1 on the class, from the broadest to the most selective.
RESPONSES = "responses"


@dataclass(frozen=True)
class SupportSample:
    """One image's examples of one class. Other objects in the image, of this class too, are unlabeled."""

    image: Tensor  # uint8 [3, H * stride, W * stride], RGB
    get_cells: Callable[[], Tensor]
    boxes: Tensor  # [K, 4]: x0, y0, x1, y1 in cells
    weight: float = 1.0  # Augmented views of one image share a weight of 1.

    @property
    def cells(self) -> Tensor:
        """[H, W, D], from `FeatureStatistics.get_cells`. The backbone runs on first use."""
        return self.get_cells()


class StageOneModel(Protocol):
    """What `CodeSource.start_from` is given: the meta-architecture, with Stage I's weights."""

    backbone: Any

    def stack_base_codes(self) -> Tensor:
        """The base classes' codes [C, F, D + 1]."""


class CodeSource(nn.Module, ABC):
    """Computes one class's code from its examples, through the sufficient statistics that a class file stores.

    No method may change the source or its arguments, or draw from a shared random generator.
    That is what keeps classes independent. A source with parameters is trained in Stage II, through these methods.
    """

    code_layout: str | tuple[str, ...] | None = None  # If set, only heads with such a `code_layout` accept the source.
    name: str | None = None  # What users call it, if not its class name. Sources for different heads may share one.

    accepts_exemplars = False  # Whether `solve` takes the statistics of `Exemplars`, in place of `observe`'s.

    def __init_subclass__(cls) -> None:
        if "observe" in vars(cls) and "accepts_exemplars" not in vars(cls):
            cls.accepts_exemplars = False  # Stored examples would bypass the subclass's own `observe`.

    def __init__(self, cfg: CfgNode | None = None):
        super().__init__()

    @classmethod
    def supports_layout(cls, layout: str) -> bool:
        """Return whether the source makes codes for a head with this `code_layout`."""
        return layout in cls.code_layout if isinstance(cls.code_layout, tuple) else cls.code_layout in (None, layout)

    @abstractmethod
    def observe(self, sample: SupportSample, space: FeatureStatistics) -> ClassStatistics:
        """Return the sufficient statistics of one image's examples."""

    @abstractmethod
    def merge(self, earlier: ClassStatistics, later: ClassStatistics) -> ClassStatistics:
        """Return the statistics of both sets of examples. Their size should not grow with the number of examples."""

    @abstractmethod
    def solve(self, statistics: ClassStatistics, space: FeatureStatistics) -> Tensor:
        """The code: fp32 [F, D + 1], the weights and bias of a 1x1 convolution on the feature map's cells.

        The head's `code_layout` says what the filters mean. F is its `num_filters`, or 1 for one filter in every role.
        """

    def observe_unlabeled(
        self, cells: Tensor, statistics: ClassStatistics, space: FeatureStatistics
    ) -> ClassStatistics:
        """Return a class's `statistics`, updated with the cells [H, W, D] of an unlabeled image."""
        raise LabelError(f"The code source {type(self).__name__.lower()!r} does not support unlabeled images.")

    def observe_negatives(self, sample: SupportSample, statistics: ClassStatistics) -> ClassStatistics:
        """Return a class's `statistics`, updated with boxes that are not of the class."""
        raise LabelError(f"The code source {type(self).__name__.lower()!r} does not support negative examples.")

    def compute_batch_statistics(
        self, samples: Sequence[SupportSample], space: FeatureStatistics
    ) -> list[ClassStatistics]:
        """`observe` for each of `samples`. Training calls this; override it to process them as a batch."""
        return [self.observe(sample, space) for sample in samples]

    def start_from(self, model: StageOneModel) -> None:  # noqa: B027
        """Initialize parameters as Stage II starts, from the model with Stage I's weights and base classes."""

    def get_statistics_weights(self, backbone: nn.Module) -> list[Tensor]:
        """The trained tensors that statistics depend on. Class files are refused by models where they differ."""
        return [*backbone.state_dict().values(), *self.state_dict().values()]


def build_code_source(cfg: CfgNode, name: str, code_layout: str) -> CodeSource:
    """Build the registered source `name` for a head with `code_layout`. Raises ModelError if there is none."""
    compatible = {
        source.name or key.lower(): source
        for key, source in CODE_SOURCE_REGISTRY
        if source.supports_layout(code_layout)
    }
    if name not in compatible:
        raise ModelError(
            f"There is no code source {name!r} for this head; choose from {', '.join(sorted(compatible))}."
        )
    source = compatible[name](cfg)
    if name != cfg.MODEL.ONCE.CODE_SOURCE and any(parameter.requires_grad for parameter in source.parameters()):
        raise ModelError(f"The code source {name!r} needs training, and this model was not trained with it.")
    return source
