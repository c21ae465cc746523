"""The ASGI application: the HTTP API and the page."""

from pathlib import Path

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, Response
from fastapi.staticfiles import StaticFiles

from once_d2.errors import ImageError, LimitError

from .decoding import DecodeQueue
from .labeling.session import LabelingSession
from .routes_detector import create_class_routes, create_detection_routes
from .routes_images import create_image_routes
from .routes_labeling import create_labeling_routes
from .security import SecurityMiddleware

_STATUS_CODES = {FileNotFoundError: 404, LimitError: 413, ImageError: 400, ValueError: 400, OSError: 500}


def create_app(session: LabelingSession, token: str | None = None) -> FastAPI:
    """Without a `token`, the application must be bound to a loopback address."""
    # FastAPI's own docs page loads its script from another site, so static/api.html shows the schema instead.
    app = FastAPI(title="once_d2", version="1", docs_url=None, redoc_url=None)
    queue = DecodeQueue()
    for create_routes in (create_class_routes, create_image_routes, create_detection_routes):
        app.include_router(create_routes(session, queue), prefix="/api")
    app.include_router(create_labeling_routes(session), prefix="/api")
    app.mount("/", StaticFiles(directory=Path(__file__).with_name("static"), html=True))
    app.add_middleware(SecurityMiddleware, token=token)
    for error_type in (*_STATUS_CODES, RequestValidationError):
        app.add_exception_handler(error_type, _report_error)
    return app


def _report_error(_: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        messages = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors()[:3])
        return JSONResponse({"detail": "; ".join(messages)}, 422)
    status_code = next(code for error_type, code in _STATUS_CODES.items() if isinstance(error, error_type))
    return JSONResponse({"detail": str(error)}, status_code)
