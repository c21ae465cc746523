"""Each command checks its arguments before it reads labels or loads a model."""

from pathlib import Path

import pytest

from once_d2 import model_zoo

from .runs import run_once

pytestmark = pytest.mark.usefixtures("in_tmp_directory")


class ConfigRequested(Exception):
    """Raised in place of loading a model. Its argument is the model's name."""


@pytest.fixture(autouse=True)
def _forbid_model_loading(monkeypatch):
    def raise_config_requested(model, device=None):
        raise ConfigRequested(model)

    monkeypatch.setattr(model_zoo, "get_trained_config", raise_config_requested)


@pytest.mark.parametrize(
    ("command", "expected_message"),
    [
        ("demo --output directory", "directory: expected a file path"),
        ("demo --output directory.png", "directory.png: expected a file path"),
        ("demo --output absent/", "absent: expected an image suffix"),
        ("demo --output a.txt", "a.txt: expected an image suffix"),
        ("demo --output file/a.png", "file is not a directory"),
        ("enroll file --classes directory", "expected a file path"),
        ("enroll file --classes file/classes", "file is not a directory"),
        ("enroll file --shots 0", "--shots must be at least 1, got 0"),
        ("enroll file --image-root absent", "--image-root must be a directory"),
        ("enroll file --background absent", "absent: No such file"),
        ("enroll --name a --example absent 1,1,9,9", "absent: No such file"),
        ("enroll --name a --example file 1,1,9,x", "X0,Y0,X1,Y1"),
        ("enroll --name a --negative file", "X0,Y0,X1,Y1"),
        ("classes --merge file --classes directory", "expected a file path"),
        ("evaluate file --base-classes --output file", "file is not a directory"),
        ("evaluate file --support absent", "absent: No such file"),
        ("evaluate file --support file --shots -1", "--shots must be at least 1"),
        ("evaluate file", "no class file"),
        ("adapt file --output directory", "exists already"),
        ("adapt file --output file/model", "file is not a directory"),
        ("adapt file --steps 0", "--steps must be at least 1"),
        ("export --output file", "file is not a directory"),
        ("export --classes absent", "no class file absent"),
    ],
)
def test_command_invalid_argument_fails_without_output(command, expected_message, capsys):
    for name in ("directory", "directory.png"):
        Path(name).mkdir()
        Path(name, "content").touch()
    Path("file").touch()
    paths_before = sorted(Path().rglob("*"))
    assert run_once(*command.split()) == 1
    assert expected_message in capsys.readouterr().err
    assert sorted(Path().rglob("*")) == paths_before


@pytest.mark.parametrize(("options", "expected"), [([], "patched_default"), (["--model", "other"], "other")])
def test_model_option_defaults_to_the_model_zoo_default(options, expected, monkeypatch):
    monkeypatch.setattr(model_zoo, "DEFAULT_MODEL", "patched_default")
    with pytest.raises(ConfigRequested, match=expected):
        run_once("demo", *options)
