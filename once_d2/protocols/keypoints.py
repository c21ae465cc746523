"""The paper's Table 4: novel keypoints, added in one batch, over many sampled support sets."""

from collections.abc import Iterator
from copy import copy, deepcopy
from statistics import fmean, pstdev

from tabulate import tabulate
from tqdm import trange

from once_d2.codes.class_store import get_codes
from once_d2.data import Dataset
from once_d2.data.catalog import get_split_name
from once_d2.data.checks import check_disjoint
from once_d2.errors import LabelError
from once_d2.evaluation.keypoint_inference import KeypointClassEvaluator
from once_d2.evaluation.metrics import Metrics, find_seen_classes

from .learner import Learner


class KeypointBenchmark:
    def __init__(self, task: str):
        self.pool = Dataset.from_catalog(get_split_name(task, "train_novel_points"))
        test = Dataset.from_catalog(get_split_name(task, "test_novel")).filter_annotated()
        check_disjoint(self.pool, test)
        self.test = KeypointClassEvaluator(test)

    def run(self, learner: Learner, shots: int, trial_count: int) -> Iterator[Metrics]:
        """Yield the metrics of each sampled support set. Test crops are encoded once if the network is fixed."""
        if seen := find_seen_classes(self.pool.class_names, learner.trained_classes):
            raise LabelError(f"The model was trained on {len(seen)} of the novel keypoints, such as {seen[0]!r}.")
        code_sets = []
        for seed in trange(trial_count, desc=f"{shots} shots", disable=None):
            updated = deepcopy(learner) if learner.changes_network else copy(learner)
            updated.add_classes(self.pool.sample(shots, seed).filter_annotated(), seed)
            codes = get_codes(updated.classes)
            if learner.changes_network:
                yield from self.test.evaluate(updated.predictor, [codes])
            else:
                code_sets.append(codes)
        if code_sets:
            yield from self.test.evaluate(learner.predictor, code_sets)


def format_keypoint_table(results: dict[int, list[Metrics]]) -> str:
    """For each number of shots, the mean and the standard deviation over the support sets."""
    rows = [
        {"shots": shots, "draws": len(trials)}
        | {
            key: f"{fmean(trial[key] for trial in trials):.1f} ± {pstdev([trial[key] for trial in trials]):.1f}"
            for key in trials[0]
        }
        for shots, trials in results.items()
    ]
    return tabulate(rows, "keys", "pipe")
