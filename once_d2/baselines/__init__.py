"""The ONCE paper's competitors, on its network. Nothing else in once_d2 imports this package."""

from collections.abc import Callable

from detectron2.config import CfgNode

from .feature_reweight import FeatureReweight
from .fine_tuning import FineTuning
from .maml import MAMLFineTuning
from .tuning import Baseline, TuningOptions

BASELINES: dict[str, Callable[[CfgNode, TuningOptions], Baseline]] = {
    "fine-tuning": FineTuning,
    "maml": MAMLFineTuning,
    "feature-reweight": FeatureReweight,
}

__all__ = ["BASELINES", "Tuning"]
