"""The package and ./run."""

import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path
from zlib import crc32

import httpx
import pytest

from once_d2 import model_zoo

from .serving import start_server_process

ROOT = Path(__file__).parents[1]


PIP = [sys.executable, "-m", "pip"]
OFFLINE_OPTIONS = ["--no-deps", "--no-build-isolation", "--no-index"]


def copy_source(destination):
    for name in ("once_d2", "once_d2_cli", "configs"):
        shutil.copytree(ROOT / name, destination / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.py", "pyproject.toml", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, destination)
    return destination


def install_package(package, site):
    subprocess.run([*PIP, "install", *OFFLINE_OPTIONS, "--no-compile", "--target", site, package], check=True)
    return site


def read_installed_files(site):
    paths = (path for path in site.rglob("*") if path.is_file() and path.parent.name != "__pycache__")
    return {path.relative_to(site): crc32(path.read_bytes()) for path in paths if ".dist-info" not in str(path)}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A directory with the wheel installed in it. The source of the wheel is deleted."""
    directory = tmp_path_factory.mktemp("wheel")
    source = copy_source(directory / "source")
    subprocess.run([*PIP, "wheel", *OFFLINE_OPTIONS, "-w", directory, source], check=True)
    shutil.rmtree(source)
    return install_package(next(directory.glob("*.whl")), directory / "site")


@pytest.mark.slow
def test_git_install_has_same_files_as_wheel(site, tmp_path):
    source = copy_source(tmp_path / "source")
    for step in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=", "commit", "-m", "test"]):
        subprocess.run(["git", "-c", "core.compression=0", *step], cwd=source, check=True)
    git_site = install_package(f"git+{source.as_uri()}", tmp_path / "site")
    assert read_installed_files(git_site) == read_installed_files(site)


@pytest.mark.slow
def test_wheel_install_works_outside_checkout(site, tmp_path):

    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    program = """
import once_d2_cli.main
from once_d2 import model_zoo
print(*[model_zoo.get_trained_config(name).MODEL.WEIGHTS for name in model_zoo.list_models()], sep="\\n")
assert once_d2_cli.main.main(["demo"]) == 0
"""
    *weights, _, summary, _ = subprocess.check_output(
        [sys.executable, "-c", program], text=True, **options
    ).splitlines()
    assert len(weights) == len(model_zoo.list_models())
    assert all(Path(path).is_relative_to(site) for path in weights)
    assert 23 <= int(re.match(r"Found (\d+) coins", summary)[1]) <= 25  # The photograph has 24.
    with (
        start_server_process(command=[site / "bin/once"], **options) as address,
        httpx.Client(trust_env=False) as client,
    ):
        for path in ("", "api/classes", *os.listdir(ROOT / "once_d2/web/static")):
            client.get(address + path).raise_for_status()


def test_help_does_not_import_numpy():
    program = "import sys, once_d2_cli.main as m; m.build_parser().format_help(); assert 'numpy' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_import_without_detectron2_error_gives_install_command():
    result = subprocess.run([sys.executable, "-S", "-c", "import once_d2"], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode
    assert "conda install -c conda-forge detectron2" in result.stderr


def test_run_script_builds_environment_once_and_rebuilds_after_interrupt_or_change(tmp_path, monkeypatch):
    for file in ("run", "environment.yml", "setup.py"):
        shutil.copy(ROOT / file, tmp_path)
    script = runpy.run_path(str(tmp_path / "run"))
    steps, commands = [], []

    def record_step(command, **_):
        steps.append(command)
        script["PREFIX"].mkdir(parents=True, exist_ok=True)
        (script["ENVIRONMENT_DIRECTORY"] / "installer").mkdir(exist_ok=True)
        if len(steps) == 3:
            (script["PREFIX"] / "half written").touch()
            raise KeyboardInterrupt
        return subprocess.CompletedProcess(command, 0)

    monkeypatch.setattr("subprocess.run", record_step)
    monkeypatch.setattr("os.execvp", lambda _, command: commands.append(command))
    monkeypatch.setattr("os.environ", {})
    with pytest.raises(KeyboardInterrupt):
        script["main"](["first"])
    script["main"](["second"])
    assert not (script["PREFIX"] / "half written").exists()
    step_count = len(steps)
    script["main"](["third"])
    assert len(steps) == step_count > 3
    (tmp_path / "environment.yml").write_text("changed")
    script["main"](["fourth"])
    assert len(steps) > step_count
    assert commands == [["second"], ["third"], ["fourth"]]
