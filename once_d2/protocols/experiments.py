"""The detection protocols. Each run starts from a copy of the given learner."""

import logging
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass
from itertools import product
from tempfile import TemporaryDirectory

from once_d2.data import Dataset
from once_d2.data.catalog import get_split_name, get_support_name
from once_d2.data.checks import check_disjoint
from once_d2.evaluation import EvaluationResult, evaluate_model, find_seen_classes

from .learner import Learner

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    shots: int
    seed: int
    added: list[str]  # The classes added so far.
    seen: list[str]  # Those of them that the model was trained on. They are not reported as novel.
    result: EvaluationResult


class Benchmark:
    """A task's test set and support sets, read and checked for overlap on construction."""

    def __init__(self, task: str, shots: Sequence[int], seeds: Sequence[int]):
        self.test = Dataset.from_catalog(get_split_name(task, "test"))
        self.supports = {
            key: Dataset.from_catalog(get_support_name(task, *key)).filter_annotated() for key in product(shots, seeds)
        }
        for support in self.supports.values():
            check_disjoint(support, self.test)

    def evaluate(self, learner: Learner, shots: int, seed: int, added: list[str]) -> Run:
        """Evaluate `learner` on the test set, after it has learned the classes `added` from a support set."""
        with TemporaryDirectory() as directory:
            result = evaluate_model(learner.predictor, learner.classes, self.test, directory)
        seen = find_seen_classes(added, learner.trained_classes)
        logger.info("%d classes from %d shots, seed %d:\n%s", len(added), shots, seed, result.format_table(added, seen))
        return Run(shots, seed, added, seen, result)


def run_batch_protocol(learner: Learner, benchmark: Benchmark) -> Iterator[Run]:
    """Incremental batch: the paper's Table 2, and on VOC its Table 3."""
    return _run_single_update(learner, benchmark, lambda updated, support, seed: updated.add_classes(support, seed))


def run_joint_protocol(learner: Learner, benchmark: Benchmark, steps: int) -> Iterator[Run]:
    """Non-incremental: the paper's Table 1."""
    return _run_single_update(
        learner, benchmark, lambda updated, support, seed: updated.add_classes_jointly(support, seed, steps)
    )


def run_sequential_protocol(learner: Learner, benchmark: Benchmark, evaluation_period: int) -> Iterator[Run]:
    """Continuous learning, the paper's Figure 4. Evaluates first, last and every `evaluation_period` classes."""
    for (shots, seed), support in benchmark.supports.items():
        updated, names = deepcopy(learner), support.class_names
        updated.classes = {name: each for name, each in updated.classes.items() if name not in names}
        if benchmark.test.get_annotated_classes().intersection(updated.classes):
            yield benchmark.evaluate(updated, shots, seed, [])
        for count, name in enumerate(names, 1):
            updated.add_classes(support.select_classes([name]).filter_annotated(), seed)
            if count % evaluation_period == 0 or count == len(names):
                yield benchmark.evaluate(updated, shots, seed, names[:count])


def _run_single_update(
    learner: Learner, benchmark: Benchmark, update: Callable[[Learner, Dataset, int], None]
) -> Iterator[Run]:
    for (shots, seed), support in benchmark.supports.items():
        updated = deepcopy(learner)
        update(updated, support, seed)
        yield benchmark.evaluate(updated, shots, seed, support.class_names)
