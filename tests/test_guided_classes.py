"""The guided head stores statistics of a class, not its examples."""

import pytest
from PIL import Image

from once_d2.codes.class_file import read_class_file

from .runs import GUIDED_MODEL, run_once
from .scenes import make_crowd_scene, make_examples
from .test_corrections import draw_hard_negatives


@pytest.mark.slow
def test_class_file_with_many_examples_stays_under_64_kb(guided_detector, tmp_path):
    guided_detector.enroll("ball", make_examples("ball", range(4)) * 3, negatives=make_examples("cone", range(3)) * 4)
    guided_detector.save_classes(tmp_path / "classes")
    assert (tmp_path / "classes").stat().st_size < 64_000


def test_enroll_command_with_background_and_negative_adds_negatives(in_tmp_directory):
    (plain, balls), (other, _, wrong) = make_crowd_scene(0), draw_hard_negatives(2, real=False)
    Image.fromarray(plain).save("red.png")
    Image.fromarray(other).save("blue.png")
    assert (
        run_once(
            "enroll", "--model", GUIDED_MODEL, "--name", "ball", "--example", "red.png", ",".join(map(str, balls[0]))
        )
        == 0
    )
    assert run_once("enroll", "--model", GUIDED_MODEL, "--name", "ball", "--background", "blue.png") == 0
    mined = read_class_file("classes.safetensors")[0]["ball"].statistics["negative_count"].item()
    assert (
        run_once(
            "enroll", "--model", GUIDED_MODEL, "--name", "ball", "--negative", "blue.png", ",".join(map(str, wrong[0]))
        )
        == 0
    )
    record = read_class_file("classes.safetensors")[0]["ball"]
    assert record.examples == 1
    assert record.statistics["negative_count"] == mined + 1 > 1
