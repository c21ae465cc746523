"""A model together with its method of learning new classes."""

from tempfile import TemporaryDirectory

from detectron2.config import CfgNode
from detectron2.data import MetadataCatalog

from once_d2.data import Dataset
from once_d2.detector import Detector
from once_d2.engine.trainer import OnceTrainer
from once_d2.inference.enrollment import reenroll_classes
from once_d2.inference.predictor import Predictor
from once_d2.modeling import ONCE

_JOINT_LR_MULTIPLIER = 0.3  # Applied to SOLVER.BASE_LR, since the model is already trained.


class Learner:
    """Learns new classes by enrollment. The baselines override `add_classes` and `add_classes_jointly`."""

    changes_network = False

    def __init__(self, cfg: CfgNode, source: str | None = None):
        detector = Detector(cfg, base_classes=True)
        self.cfg, self.source = cfg, source
        self.predictor, self.classes = detector.predictor, detector.get_snapshot().classes
        # MAML stores no base classes, so its training datasets' metadata names them.
        metadata = [MetadataCatalog.get(name) for name in cfg.DATASETS.TRAIN if name in MetadataCatalog]
        self.trained_classes = set(self.classes) or {
            name for each in metadata for name in each.get("thing_classes", ())
        }

    @property
    def model(self) -> ONCE:
        return self.predictor.model

    def add_classes(self, support: Dataset, seed: int) -> None:
        """Learn the classes of `support` from it alone."""
        self.classes = reenroll_classes(self.predictor, self.classes, support, self.source)

    def add_classes_jointly(self, support: Dataset, seed: int, steps: int) -> None:
        """Train for `steps` on `support` and the base data, then enroll. `support.name` must be registered."""
        cfg = self.cfg.clone()
        cfg.SEED = seed
        cfg.DATASETS.TRAIN, cfg.DATASETS.TEST = (*cfg.DATASETS.TRAIN, support.name), ()
        cfg.DATASETS.PRACTICE = ()
        cfg.SOLVER.MAX_ITER, cfg.SOLVER.WARMUP_ITERS = steps, steps // 10
        cfg.SOLVER.LR_SCHEDULER_NAME, cfg.SOLVER.BASE_LR = "WarmupCosineLR", _JOINT_LR_MULTIPLIER * cfg.SOLVER.BASE_LR
        with TemporaryDirectory() as cfg.OUTPUT_DIR:
            trainer = OnceTrainer(cfg)
            trainer.resume_or_load(resume=False)
            trainer.train()
        self.predictor = Predictor.from_config(cfg, trainer.checkpointer.model.eval())
        self.classes = self.model.solve_base_classes()
        self.add_classes(support, seed)
