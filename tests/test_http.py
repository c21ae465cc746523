"""The HTTP API."""

import io
import os
import zipfile
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from fastapi.testclient import TestClient
from PIL import ExifTags, Image

from once_d2 import Detector, limits
from once_d2.codes.class_file import read_class_file
from once_d2.web.app import create_app

from .labeling_fixtures import BOXES, add_boxes, list_annotations
from .runs import run_once
from .scenes import make_scene
from .serving import open_session, start_server_process

BALLS = {"name": "ball", "image": "0.png", "boxes": BOXES[0]["ball"]}
ADD_BOX = {"type": "add_box", "image": "0.png", "box": BOXES[0]["ball"][0], "class_name": "ball"}
FAST_MODEL = "once_r18_base60"
TOKEN = "a-token-of-enough-letters"


def create_client(session, token=None):
    """A client of an application in this process. No socket is opened."""
    return TestClient(create_app(session, token), "http://localhost:8765")


@pytest.fixture
def client(session):
    return create_client(session)


@pytest.fixture
def class_file(tmp_path):
    return tmp_path / "classes.safetensors"


def get_example_counts(response):
    return [(each["name"], each["examples"]) for each in response.json()["classes"]]


def test_detections_by_name_and_by_body_equal_detector_results(client, detector, image_directory):
    assert get_example_counts(client.post("/api/examples", json=BALLS)) == [("ball", 2)]
    by_name = client.get("/api/detections", params={"image": "1.png"}).json()
    assert by_name == client.post("/api/detections", content=(image_directory / "1.png").read_bytes()).json()
    expected = detector.detect(make_scene(1)[0]).scores.tolist()
    assert expected
    assert [each["score"] for each in by_name["detections"]] == pytest.approx(expected, abs=1e-4)
    assert Image.open(io.BytesIO(client.get("/api/heatmap?image=0.png&name=ball").content)).mode == "RGBA"
    assert "/api/landmarks" in client.get("/openapi.json").json()["paths"]
    assert sorted(os.listdir(image_directory)) == ["0.png", "1.png", "2.png"]  # No store without an edit.


def test_class_changes_are_saved_and_undoable(client, class_file):
    client.post("/api/examples", json=BALLS)
    first_content, first_detections = class_file.read_bytes(), client.get("/api/detections?image=1.png").json()
    client.post("/api/negatives", json=BALLS | {"boxes": BOXES[0]["cone"]})
    assert class_file.read_bytes() != first_content
    assert client.get("/api/detections?image=1.png").json() != first_detections
    assert get_example_counts(client.delete("/api/classes?name=ball")) == []
    assert not read_class_file(class_file)[0]
    assert [client.post("/api/undo").json()["can_undo"] for _ in range(2)] == [True, True]
    assert client.get("/api/class-file").content == first_content


def test_export_with_unreadable_image_lists_it_and_has_the_rest(client, image_directory):
    client.post("/api/examples", json=BALLS)
    (image_directory / "2.png").write_bytes(b"corrupt")
    entries = [("error" in entry, entry["image"]) for entry in client.get("/api/export").json()]
    assert entries == [(False, "0.png"), (False, "1.png"), (True, "2.png")]
    archive = zipfile.ZipFile(io.BytesIO(client.get("/api/export?format=yolo").content))
    assert archive.read("labels/1.txt").startswith(b"0 0.")
    assert b"2.png" in archive.read("unreadable.log")


def test_class_file_changed_by_another_program_is_reloaded(client, class_file):
    client.post("/api/examples", json=BALLS)
    assert run_once("classes", "--classes", class_file, "--rename", "ball", "orb") == 0
    assert client.post("/api/undo").status_code == 400
    assert get_example_counts(client.post("/api/examples", json=BALLS)) == [("orb", 2), ("ball", 2)]
    content = class_file.read_bytes()
    class_file.write_bytes(content[:-1])
    assert [client.post("/api/examples", json=BALLS).status_code for _ in range(2)] == [400, 400]
    assert class_file.read_bytes() == content[:-1]
    class_file.write_bytes(content)
    assert get_example_counts(client.get("/api/classes")) == [("orb", 2), ("ball", 2)]


def test_bad_input_or_failed_save_changes_no_class(client, class_file, monkeypatch):
    client.post("/api/examples", json=BALLS)
    content = class_file.read_bytes()

    def raise_disk_full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    for change, status_code, cause in [
        ({"boxes": [[1, 1, 1, 9]]}, 400, "no area"),
        ({"boxes": [[1, 1, 9]]}, 422, "boxes"),
        ({"name": " "}, 400, "blank"),
        ({"image": "absent.png"}, 404, "absent.png"),
        ({}, 500, "No space"),
    ]:
        response = client.post("/api/examples", json=BALLS | change)
        assert response.status_code == status_code
        assert cause in response.json()["detail"]
    assert get_example_counts(client.get("/api/classes")) == [("ball", 2)]
    assert class_file.read_bytes() == content


@pytest.mark.parametrize(
    ("change", "status_code", "cause"),
    [
        ({"box": [400, 1, 500, 9]}, 400, "no area"),
        ({"box": [1, 1, 9]}, 422, "box"),
        ({"class_name": " "}, 400, "blank"),
        ({"class_name": None, "status": "accepted"}, 400, "class_name"),
        ({"keypoints": [[1, 1, 2]]}, 400, "0 keypoints"),
        ({"image": "../outside.png"}, 404, "outside.png"),
        ({"image": "./0.png"}, 404, "./0.png"),
        ({"type": "update_box", "id": "absent"}, 400, "absent"),
    ],
)
def test_edit_with_invalid_operation_applies_none(client, session, change, status_code, cause):
    response = client.post("/api/edits", json={"operations": [ADD_BOX, ADD_BOX | change]})
    assert response.status_code == status_code
    assert cause in response.json()["detail"]
    assert list_annotations(session) == []


def test_repeated_request_id_applies_edit_and_undo_once(client, session):
    for request_id in ["a", "a", "b"]:
        client.post(f"/api/edits?request_id={request_id}", json={"operations": [ADD_BOX | {"class_name": None}]})
    assert len(list_annotations(session)) == 2
    for _ in range(2):
        client.post("/api/edits/undo?request_id=c")
    assert len(list_annotations(session)) == 1


def test_delete_class_with_annotations_is_refused(client, session):
    add_boxes(session, "ball")
    assert "remove_class" in client.delete("/api/classes?name=ball").json()["detail"]
    assert len(list_annotations(session)) == 2


def test_routes_read_only_visible_images_inside_directory(client, image_directory, tmp_path):
    for path in (tmp_path / "outside.png", image_directory / ".hidden.png"):
        Image.new("RGB", (9, 9)).save(path)
    (image_directory / "link.png").symlink_to(tmp_path / "outside.png")
    (image_directory / "up").symlink_to(tmp_path)
    (image_directory / "labels.json").write_text("{}")
    assert client.get("/api/images").json() == ["0.png", "1.png", "2.png"]
    outside = ["../outside.png", str(tmp_path / "outside.png"), "link.png", "up/outside.png"]
    for image in [*outside, ".hidden.png", "labels.json", "\0.png"]:
        parameters = {"image": image, "x0": 0, "y0": 0, "x1": 5, "y1": 5, "is_current": True}
        for route in ("picture", "size", "detections", "crop", "state"):
            assert client.get(f"/api/{route}", params=parameters).status_code == 404
        assert client.post("/api/examples", json=BALLS | {"image": image}).status_code == 404


@pytest.mark.parametrize("name", ["rotated.jpg", "rotated.png"])
def test_thumbnail_and_crop_of_rotated_image_are_upright(client, image_directory, name):
    image, exif = Image.new("RGB", (1600, 1200), "blue"), Image.Exif()
    image.paste("red", (0, 0, 800, 800))
    exif[ExifTags.Base.Orientation] = 6
    image.transpose(Image.Transpose.ROTATE_90).save(image_directory / name, exif=exif)
    thumbnail = Image.open(io.BytesIO(client.get(f"/api/picture?image={name}&side=80").content))
    crop = Image.open(io.BytesIO(client.get(f"/api/crop?image={name}&x0=0&y0=0&x1=800&y1=800").content))
    assert thumbnail.size == (80, 60)
    assert thumbnail.getpixel((10, 10)) == pytest.approx((255, 0, 0), abs=5)
    assert crop.getpixel((160, 160)) == pytest.approx((255, 0, 0), abs=20)
    assert crop.getpixel((182, 182)) == pytest.approx((0, 0, 255), abs=20)


def test_upload_stays_inside_directory_and_replaces_nothing(client, image_directory):
    first, second = ((image_directory / f"{seed}.png").read_bytes() for seed in (0, 1))

    def upload_file(name, content):
        return client.post("/api/images", params={"name": name}, content=content)

    names = [upload_file("../../猫.PNG", content).json() for content in (first, second, first)]
    assert names == ["uploads/猫.PNG", "uploads/猫 (2).PNG", "uploads/猫.PNG"]
    assert upload_file("page.html", first).status_code == 400
    assert upload_file("a.png", b"not an image").status_code == 400
    assert upload_file("a.png", bytes(limits.UPLOAD_BYTES + 1)).status_code == 413
    assert upload_file("a.png", iter([first])).status_code == 411
    assert client.get("/api/images").json() == ["0.png", "1.png", "2.png", *sorted(set(names))]


def test_cross_site_requests_are_refused(client, class_file):
    assert client.get("/api/images", headers={"Origin": "http://localhost:8765"}).status_code == 200
    for headers in [
        {"Host": "elsewhere.invalid"},
        {"Host": "localhost.elsewhere.invalid:8765"},
        {"Origin": "http://elsewhere.invalid"},
        {"Origin": "http://localhost:9999"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
    ]:
        assert client.get("/api/images", headers=headers).status_code == 403
        assert client.post("/api/examples", json=BALLS, headers=headers).status_code == 403
    assert not class_file.exists()


def test_token_is_required_for_every_path(session):
    client = create_client(session, TOKEN)
    for path in ("/", "/?token=wrong", "/api/images", "/api/state", "/openapi.json"):
        assert client.get(path, headers={"Authorization": "Bearer wrong"}).status_code == 401
    assert client.get("/api/images", headers={"Authorization": f"Bearer {TOKEN}", "Host": "lab"}).status_code == 200
    assert client.get(f"/?token={TOKEN}").status_code == 200
    assert client.get("/api/images").status_code == 200


@pytest.mark.slow
def test_server_killed_after_concurrent_clients_loses_nothing(image_directory, class_file):
    arguments = [image_directory, "--classes", class_file, "--host", "127.0.0.2", "--cache-size", "0"]
    with start_server_process(*arguments, "--model", FAST_MODEL) as printed_address:
        address, token = printed_address.split("?token=")
        options = {"base_url": address, "trust_env": False, "timeout": 120}
        assert httpx.Client(**options).get("/api/images").status_code == 401

        def run_client(index):
            with httpx.Client(headers={"Authorization": f"Bearer {token}"}, **options) as client:
                client.post("/api/search?is_paused=true").raise_for_status()
                for name in (f"own {index}", "shared"):
                    client.post("/api/examples", json=BALLS | {"name": name}).raise_for_status()
                    detections = client.get("/api/detections?image=0.png&threshold=0").json()["detections"]
                    assert name in {each["class"] for each in detections}
                operation = ADD_BOX | {"box": [20 * index, 0, 20 * index + 19, 50]}
                client.post("/api/edits", json={"operations": [operation]}).raise_for_status()

        list(ThreadPoolExecutor(8).map(run_client, range(8)))
    counts = {name: record.examples for name, record in read_class_file(class_file)[0].items() if name != "ball"}
    assert counts == {f"own {index}": 2 for index in range(8)} | {"shared": 16}
    with open_session(Detector.load(FAST_MODEL), image_directory) as session:
        assert len(list_annotations(session)) == 8
        session.search.update_classes()
        assert session.service.records["ball"].examples == 8
