"""The routes that the labeling page uses."""

import asyncio
import shutil
import time
from pathlib import Path
from tempfile import mkdtemp
from typing import Annotated, Literal

from fastapi import APIRouter, Query
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import FileResponse, JSONResponse, Response
from starlette.background import BackgroundTask

from .labeling.dataset_export import collect_labels, write_dataset
from .labeling.operations import Identifier
from .labeling.session import LabelingSession
from .labeling.store import Row
from .schemas import Edit

Offset = Annotated[int, Query(ge=0, le=10**9)]
Limit = Annotated[int, Query(ge=1, le=1000)]

_LONG_POLL_SECONDS = 1.0
_POLL_INTERVAL_SECONDS = 0.02


def create_labeling_routes(session: LabelingSession) -> APIRouter:
    routes, search = APIRouter(), session.search

    @routes.get("/state")
    async def get_state(image: str | None = None, after: int | None = None, is_current: bool = False) -> Response:
        """The classes, the search's progress, and the annotations and proposals of `image`.

        With `after`, waits up to a second for a `search_revision` other than that. `is_current` searches `image` first.
        """
        if image and is_current:
            await run_in_threadpool(search.set_current_image, image)
        deadline = time.monotonic() + _LONG_POLL_SECONDS
        while search.revision == after and time.monotonic() < deadline:
            await asyncio.sleep(_POLL_INTERVAL_SECONDS)
        return JSONResponse(await run_in_threadpool(session.get_state, image))

    @routes.get("/image-states")
    def list_image_states(rescan: bool = False) -> Response:
        """Each image's status, counts and uncertainty. `rescan` lists the directory again."""
        if rescan:
            search.scan_directory()
        return JSONResponse(session.list_image_states())

    @routes.post("/edits")
    def apply_edit(edit: Edit, request_id: Identifier | None = None) -> dict[str, int]:
        """Change the annotations. A repeated `request_id` has no effect."""
        return {"revision": session.apply_edit(edit.operations, edit.description, edit.image, request_id)}

    @routes.post("/edits/{direction}")
    def replay_edit(direction: Literal["undo", "redo"], request_id: Identifier | None = None) -> Row:
        """Undo or redo one edit of the annotations, whichever client made it."""
        return session.replay_edit(is_redo=direction == "redo", request_id=request_id)

    @routes.post("/search")
    def control_search(is_paused: bool) -> None:
        """Cancel or resume the background search."""
        search.set_paused(is_paused)

    @routes.get("/proposals")
    def list_proposals(class_name: str, offset: Offset = 0, limit: Limit = 60) -> Row:
        """One class's proposals in all unreviewed images, by descending score."""
        return session.list_class_proposals(class_name, offset, limit)

    @routes.get("/annotations")
    def list_annotations(class_name: str, is_positive: bool = True, offset: Offset = 0, limit: Limit = 60) -> Row:
        """One class's examples or negatives, latest first."""
        return session.list_class_annotations(class_name, is_positive, offset, limit)

    @routes.get("/dataset", response_class=Response)
    def download_dataset(
        format: Literal["coco", "yolo", "voc", "coco-seg", "yolo-seg", "yolo-obb"] = "coco",
        include_unreviewed: bool = False,
        val_fraction: Annotated[float, Query(ge=0, lt=1)] = 0.2,
        seed: int = 0,
    ) -> Response:
        """A ZIP of the images and their labels, split into train and val."""
        directory = Path(mkdtemp())
        try:
            labeled = collect_labels(session.images, session.store, session if include_unreviewed else None)
            write_dataset(labeled, directory / format, format, val_fraction, seed)
            archive = shutil.make_archive(str(directory / format), "zip", directory / format)
        except BaseException:
            shutil.rmtree(directory)
            raise
        headers, cleanup = {"X-Skipped-Images": str(len(labeled.skipped))}, BackgroundTask(shutil.rmtree, directory)
        return FileResponse(archive, headers=headers, filename=f"dataset-{format}.zip", background=cleanup)

    return routes
