"""The examples in the documentation run, and its links resolve."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
from PIL import Image

from once_d2.codes import CODE_SOURCE_REGISTRY
from once_d2.data.media.video import open_video_writer
from once_d2_cli.arguments import build_parser

from .runs import run_once
from .scenes import make_scene, write_coco, write_keypoint_coco

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "datasets/README.md", *sorted(ROOT.glob("docs/*.md"))]
CARDS = sorted(ROOT.glob("once_d2/model_zoo/cards/*.md"))


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/usage.md",
        "docs/data.md",
        "docs/landmarks.md",
        "docs/architecture.md",
        "docs/counting.md",
    ],
)
@pytest.mark.slow
def test_docs_examples_run_without_error(page, in_tmp_directory, monkeypatch):
    monkeypatch.setattr(CODE_SOURCE_REGISTRY, "_obj_map", dict(CODE_SOURCE_REGISTRY))
    monkeypatch.setattr("once_d2.adaptation.training._MAX_STEPS", 2)
    monkeypatch.setattr("once_d2.adaptation.training._MAX_CROPS", 6)
    Path("photos").mkdir()
    for seed, name in enumerate(["a.jpg", "b.jpg", "c.jpg", "photos/d.jpg"]):
        Image.fromarray(make_scene(seed, (400, 300))[0]).save(name)
    with open_video_writer(Path("belt.mp4"), 5) as write_frame:
        write_frame(make_scene(0, (400, 300))[0])
    shutil.copytree("photos", "empty_scenes")
    write_coco(Path("labels.json"), [0])
    write_coco(Path("test.json"), [1])
    write_keypoint_coco(Path("poses.json"), [2])
    write_keypoint_coco(Path("test_poses.json"), [3])
    namespace = {}
    blocks = re.findall(r"```(python|sh)\n(.*?)```", (ROOT / page).read_text().partition("## ONNX")[0], re.DOTALL)
    assert blocks
    for language, block in blocks:
        if language == "python":
            exec(block, namespace)
        for line in re.findall(r"^(?:\./run )?once (.*)", block if language == "sh" else "", re.MULTILINE):
            arguments = shlex.split(line, comments=True)
            if build_parser().parse_args(arguments).command != "serve":  # The server does not exit.
                assert run_once(*arguments) == 0, line


@pytest.mark.parametrize("page", PAGES + CARDS, ids=lambda page: str(page.relative_to(ROOT)))
def test_docs_links_resolve(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}, anchor
