"""The routes that list, upload and render the directory's images."""

import io
import math
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Query, Request
from fastapi.responses import Response
from PIL import Image

from once_d2.data.media.images import load_pil_image, read_image_size

from .decoding import DecodeQueue
from .image_store import FileSignature, ImageStore, get_file_signature
from .labeling.session import LabelingSession

IMAGE_BODY = {"requestBody": {"required": True, "content": {"application/octet-stream": {}}}}

Coordinate = Annotated[float, Query(ge=0, le=1e6)]

_CROP_SIDE = 192
_CROP_MARGIN = 0.15  # On each side, as a fraction of the box's longer side. The page outlines the box accordingly.
_MAX_CACHED_CROPS = 2000


def create_image_routes(session: LabelingSession, queue: DecodeQueue) -> APIRouter:
    routes = APIRouter()
    images: ImageStore = session.images

    @lru_cache(_MAX_CACHED_CROPS)
    def render_crop(path: Path, _: FileSignature, x0: float, y0: float, x1: float, y1: float) -> bytes:
        height, width = read_image_size(path)
        radius = (0.5 + _CROP_MARGIN) * min(max(x1 - x0, y1 - y0, 1), max(height, width))
        image = load_reduced_image(path, math.ceil(max(height, width) * min(_CROP_SIDE / (2 * radius), 1)))
        scale, center = max(image.size) / max(height, width), ((x0 + x1) / 2, (y0 + y1) / 2)
        extent = [scale * (value + sign * radius) for sign in (-1, 1) for value in center]
        crop = image.transform((_CROP_SIDE, _CROP_SIDE), Image.Transform.EXTENT, extent, Image.Resampling.BICUBIC)
        return encode_image(crop, "jpeg")

    @routes.get("/images")
    def list_images() -> list[str]:
        return images.list_names()

    @routes.post("/images", openapi_extra=IMAGE_BODY)
    async def upload_image(name: str, request: Request) -> str:
        """The body is an image file. Returns the name that it is saved under."""

        def save_image(body: io.BytesIO) -> str:
            saved_name = images.add_image(name, body.getvalue())
            session.search.scan_directory()
            return saved_name

        return await queue.run_on_body(request, save_image)

    @routes.get("/picture", response_class=Response)
    def get_image(image: str, side: Annotated[int, Query(ge=16, le=8192)] = 4096) -> Response:
        """The image as the detector sees it: an upright JPEG, reduced to at most `side` pixels each way."""
        content = queue.run_on_file(
            images.get_path(image), lambda path: encode_image(load_reduced_image(path, side), "jpeg")
        )
        return Response(content, media_type="image/jpeg")

    @routes.get("/crop", response_class=Response)
    def get_crop(image: str, x0: Coordinate, y0: Coordinate, x1: Coordinate, y1: Coordinate) -> Response:
        """A square JPEG centered on a box."""
        path = images.get_path(image)
        content = queue.run_on_file(path, lambda _: render_crop(path, get_file_signature(path), x0, y0, x1, y1))
        return Response(content, media_type="image/jpeg")

    @routes.get("/size")
    def get_size(image: str) -> dict[str, int]:
        """The image's upright height and width."""
        return dict(zip(("height", "width"), queue.run_on_file(images.get_path(image), read_image_size), strict=True))

    return routes


def load_reduced_image(path: Path, max_side: int) -> Image.Image:
    """`load_pil_image`, reduced to at most `max_side` pixels each way. A JPEG is decoded at a lower resolution."""
    image = None
    if min(read_image_size(path)) >= 2 * max_side:
        with suppress(OSError), Image.open(path, formats=["JPEG"]) as jpeg:  # Else the full reader names the cause.
            jpeg.draft(None, (max_side, max_side))
            image = load_pil_image(jpeg).copy()
    image = image or load_pil_image(path)
    image.thumbnail((max_side, max_side))
    return image


def encode_image(image: Image.Image, format: str) -> bytes:
    image.save(file := io.BytesIO(), format, quality=90)
    return file.getvalue()
