import logging
import os

if os.getenv("PYTEST_XDIST_WORKER"):  # Before PyTorch starts, and for every process that a test starts.
    os.environ["OMP_NUM_THREADS"] = str(max(os.cpu_count() // int(os.environ["PYTEST_XDIST_WORKER_COUNT"]), 1))
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import pytest
from hypothesis import settings

from .backbone_cache import BackboneCache
from .runs import GUIDED_MODEL, load_detector, make_tiny_config, train
from .scenes import write_coco

pytest_plugins = ["tests.browser", "tests.labeling_fixtures"]

# pytest gives a handler to each logger that does not propagate, and with one `torch.export` takes twice as long.
logging.getLogger("torch.__trace").propagate = True

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """Start the longest files first, so that the two workers finish together."""
    items.sort(key=lambda item: item.path.name not in ("test_stages.py", "test_deployment.py", "test_training.py"))


@pytest.fixture(scope="session", autouse=True)
def backbone_cache():
    cache = BackboneCache()
    with pytest.MonkeyPatch.context() as monkeypatch:
        cache.install(monkeypatch)
        yield cache


@pytest.fixture
def without_backbone_cache(backbone_cache):
    """For tests of the backbone itself, or of its determinism."""
    backbone_cache.is_enabled = False
    yield
    backbone_cache.is_enabled = True


@pytest.fixture
def detector():
    """The default model, with no class."""
    return load_detector()


@pytest.fixture
def guided_detector():
    """The model with the guided head, with no class."""
    return load_detector(GUIDED_MODEL)


@pytest.fixture
def in_tmp_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def labels(tmp_path):
    return write_coco(tmp_path / "support" / "labels.json", [0, 1])


@pytest.fixture(scope="session")
def train_labels(tmp_path_factory):
    return write_coco(tmp_path_factory.mktemp("train") / "labels.json", range(8))


@pytest.fixture(scope="session")
def stage_one(train_labels, tmp_path_factory):
    """The directory of a very short Stage I run."""
    directory = tmp_path_factory.mktemp("stage_one")
    train(make_tiny_config(train_labels, directory))
    return directory
