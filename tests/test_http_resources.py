"""The server's memory bound, and symlink loops in its directory."""

import io
import time
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest
from fastapi.testclient import TestClient
from PIL import Image

from once_d2.web.app import create_app
from once_d2.web.image_store import ImageStore


@pytest.fixture
def client(tmp_path):
    Image.new("RGB", (20, 20)).save(tmp_path / "a.png")
    with TestClient(create_app(Mock(images=ImageStore(tmp_path))), "http://localhost") as client:
        yield client


def test_large_images_are_decoded_one_at_a_time(client, tmp_path, monkeypatch):
    active, counts = [], []

    def load_slowly(image):
        active.append(image)
        time.sleep(0.03)
        counts.append(len(active))
        active.pop()
        return Image.new("RGB", (20, 20))

    def send_request(index):
        if index % 2:
            return client.get("/api/picture?image=a.png").status_code
        return client.post("/api/images?name=b.png", content=(tmp_path / "a.png").read_bytes()).status_code

    monkeypatch.setattr("once_d2.web.decoding._LARGE_PIXELS", 100)
    for module in ("routes_images", "image_store"):
        monkeypatch.setattr(f"once_d2.web.{module}.load_pil_image", load_slowly)
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(send_request, range(6))) == [200] * 6
    assert counts == [1] * 6


def test_upload_spooled_to_disk_is_saved_intact(client, tmp_path):
    Image.new("RGB", (700, 700), "red").save(file := io.BytesIO(), "BMP")
    name = client.post("/api/images?name=b.bmp", content=file.getvalue()).json()
    assert (tmp_path / name).read_bytes() == file.getvalue()


def test_symlink_loop_is_not_listed(client, tmp_path):
    (tmp_path / "loop.png").symlink_to("loop.png")
    (tmp_path / "again").symlink_to(".")
    assert client.get("/api/images").json() == ["a.png"]
    for name in ("loop.png", "x" * 300 + ".png"):
        assert client.get("/api/size", params={"image": name}).status_code == 404
