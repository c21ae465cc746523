"""COCO's metrics for each class, and their means over groups of classes."""

import math
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from tabulate import tabulate

METRICS = ("AP", "AP50", "AP75", "APs", "APm", "APl", "AR", "ARs", "ARm", "ARl")

Metrics = dict[str, float]  # By metric, in percent. NaN where there is no object of that size.

_VOC_TO_COCO = {"aeroplane": "airplane", "motorbike": "motorcycle", "sofa": "couch", "tvmonitor": "tv"}


@dataclass(frozen=True)
class EvaluationResult:
    by_class: dict[str, Metrics]

    @classmethod
    def from_coco(cls, coco_eval: Any, standard_eval: Any, class_names: Sequence[str]) -> Self:
        """METRICS from the accumulated COCOeval `coco_eval`, and "AP_COCO" and "AR_COCO" from `standard_eval`."""
        rows = zip(class_names, _compute_class_metrics(coco_eval), _compute_class_metrics(standard_eval), strict=True)
        return cls({name: metrics | {"AP_COCO": coco["AP"], "AR_COCO": coco["AR"]} for name, metrics, coco in rows})

    @property
    def metrics(self) -> Sequence[str]:
        return list(next(iter(self.by_class.values()), METRICS))

    def mean(self, names: Collection[str] | None = None) -> Metrics:
        """Average over the classes `names`, or all. This equals pycocotools' result with `catIds` set to them."""
        rows = [row for name, row in self.by_class.items() if names is None or name in names]
        columns = {metric: [row[metric] for row in rows if not math.isnan(row[metric])] for metric in self.metrics}
        return {metric: sum(values) / len(values) if values else math.nan for metric, values in columns.items()}

    def compute_group_means(self, added: Collection[str], seen: Collection[str] = ()) -> dict[str, Metrics]:
        """Average over each non-empty group of classes, and over "all" if there are several groups.

        Args:
            added: the classes learned from a support set. The others are "base".
            seen: the added classes that the model was trained on. They are "seen", and the other added ones "novel".
        """
        names = set(self.by_class)
        groups = {"novel": names & set(added) - set(seen), "seen": names & set(seen), "base": names - set(added)}
        means = {group: self.mean(members) for group, members in groups.items() if members}
        return means | {"all": self.mean()} if len(means) > 1 else means

    def flatten(self, added: Collection[str], seen: Collection[str] = ()) -> Metrics:
        """For detectron2's event storage: "AP" and so on for all classes, then "novel/AP" and "AP-<class>"."""
        means = self.compute_group_means(added, seen)
        groups = {f"{group}/{key}": row[key] for group, row in means.items() for key in row if group != "all"}
        return self.mean() | groups | {f"AP-{name}": row["AP"] for name, row in self.by_class.items()}

    def format_table(self, added: Collection[str], seen: Collection[str] = ()) -> str:
        rows = [[group, *row.values()] for group, row in self.compute_group_means(added, seen).items()]
        return tabulate(rows, ["classes", *self.metrics], "pipe", floatfmt=".2f")


def find_seen_classes(added: Collection[str], trained: Collection[str]) -> list[str]:
    """Return those of `added` that are in `trained`, ignoring case, separators and VOC's names for COCO's classes."""

    def normalize_name(name: str) -> str:
        key = re.sub(r"[\s_-]", "", name.casefold())
        return _VOC_TO_COCO.get(key, key)

    trained_keys = set(map(normalize_name, trained))
    return [name for name in added if normalize_name(name) in trained_keys]


def _compute_class_metrics(coco_eval: Any) -> list[Metrics]:
    """For each class, at the highest of the COCOeval's `maxDets`."""
    # [IoU threshold, class, size], with -1 where there is no ground truth.
    precision, recall = coco_eval.eval["precision"][..., -1].mean(1), coco_eval.eval["recall"][..., -1]
    ap, ar = precision.mean(0), recall.mean(0)
    table = np.c_[ap[:, 0], precision[0, :, 0], precision[5, :, 0], ap[:, 1:], ar]
    return [dict(zip(METRICS, row, strict=True)) for row in np.where(table < 0, np.nan, 100 * table).tolist()]
