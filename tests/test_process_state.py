"""The library leaves its host process alone, unless `configure_process` is called."""

import json
import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub.constants import HF_HOME

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def changed_settings(tmp_path_factory):
    """From a new interpreter. Its cache is empty, so the backbone is compiled too."""
    cache_directory = str(tmp_path_factory.mktemp("cache"))
    # `torch.export` would otherwise store its default for TORCHINDUCTOR_CACHE_DIR in the environment.
    environment = dict(
        os.environ, XDG_CACHE_HOME=cache_directory, TORCHINDUCTOR_CACHE_DIR=cache_directory, HF_HOME=HF_HOME
    )
    command = [sys.executable, "-P", Path(__file__).with_name("process_state.py")]
    return json.loads(subprocess.check_output(command, env=environment))


@pytest.mark.parametrize("step", ["import_package", "run_detector"])
def test_library_without_configure_process_changes_no_setting(changed_settings, step):
    assert changed_settings[step] == []


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="Only glibc's allocator is tuned.")
def test_configure_process_changes_the_documented_settings(changed_settings):
    assert changed_settings["configure_process"] == ["allocator", "warning filters"]
