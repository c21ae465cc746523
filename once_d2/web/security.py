"""Rejecting cross-site, unauthenticated and oversized requests before their body is read."""

import secrets
from urllib.parse import urlsplit

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import JSONResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from once_d2 import limits

LOOPBACK_HOSTS = ("127.0.0.1", "localhost", "::1")

_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; frame-ancestors 'none'; base-uri 'none'; form-action 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-cache",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class SecurityMiddleware:
    """Without a token only loopback names are served, which prevents DNS rebinding."""

    def __init__(self, app: ASGIApp, token: str | None):
        self.app, self.token = app, token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        response = self._check_request(Request(scope)) if scope["type"] == "http" else None
        await (response or self.app)(scope, receive, send_with_headers)

    def _check_request(self, request: Request) -> Response | None:
        """Return the response that ends the request, or None to pass it to the application."""
        headers, host = request.headers, request.headers.get("host", "")
        if not self.token and _parse_hostname(host) not in LOOPBACK_HOSTS:
            return _make_error_response(403, "The Host header does not name this machine.")
        is_cross_site = headers.get("sec-fetch-site") in ("cross-site", "same-site") and request.url.path != "/"
        if is_cross_site or headers.get("origin", f"http://{host}") not in (f"http://{host}", f"https://{host}"):
            return _make_error_response(403, "Requests from other sites are refused.")
        if self.token:
            cookie = f"once_token_{request.url.port}"  # Browsers share cookies between a host's ports.
            if request.url.path == "/" and self._is_token(request.query_params.get("token", "")):
                response = RedirectResponse("/", 303)
                response.set_cookie(cookie, self.token, httponly=True)
                return response
            bearer = headers.get("authorization", "").removeprefix("Bearer ")
            if not (self._is_token(bearer) or self._is_token(request.cookies.get(cookie, ""))):
                return _make_error_response(
                    401, "Open the address that `once serve` printed, or send its token as a Bearer."
                )
        if "transfer-encoding" in headers:
            return _make_error_response(411, "Send a Content-Length.")
        if int(headers.get("content-length", 0)) > limits.UPLOAD_BYTES:
            return _make_error_response(413, f"A request may have at most {limits.UPLOAD_BYTES:,} bytes.")
        return None

    def _is_token(self, candidate: str) -> bool:
        return secrets.compare_digest(candidate.encode(), (self.token or "").encode())


def _parse_hostname(host: str) -> str | None:
    try:
        return urlsplit(f"//{host}").hostname
    except ValueError:
        return None


def _make_error_response(status: int, reason: str) -> Response:
    return JSONResponse({"detail": reason}, status)
