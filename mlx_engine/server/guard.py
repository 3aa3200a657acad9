"""Decides who may call, before a body is read: a web page must not be able to drive a local server."""

import ipaddress
import secrets
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mlx_engine.server.errors import ApiError

MAX_BODY_BYTES = 16 * 2**20


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


class Guard:
    def __init__(self, app: ASGIApp, api_key: str | None, checks_host: bool) -> None:
        self._app, self._api_key, self._checks_host = app, api_key, checks_host

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            self._check(scope)
            body = await _read_body(receive)
        except ApiError as error:
            await error.response(scope)(scope, receive, send)
            return
        unread = [body]

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        await self._app(scope, replay, send)

    def _check(self, scope: Scope) -> None:
        headers = Headers(scope=scope)
        # A page that rebinds its own name to 127.0.0.1 still sends that name.
        if self._checks_host and not is_loopback(_host_name(headers.get("host", ""))):
            raise ApiError(403, "The Host header must be localhost or a loopback address.")
        if self._api_key and scope["path"] != "/health":
            scheme, _, key = headers.get("authorization", "").partition(" ")
            keys = (key * (scheme.lower() == "bearer"), headers.get("x-api-key", ""))
            if not any(secrets.compare_digest(each.encode("latin-1"), self._api_key.encode()) for each in keys):
                problem = "The API key is missing or wrong. Send it as a Bearer token, or as x-api-key."
                raise ApiError(401, problem, "invalid_api_key")
        # A page may post a form or plain text anywhere, but JSON only where CORS lets it.
        if (
            scope["method"] == "POST"
            and headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json"
        ):
            raise ApiError(415, "The Content-Type must be application/json.")
        if int(headers.get("content-length", 0)) > MAX_BODY_BYTES:
            raise _too_large()


def _host_name(header: str) -> str:
    try:
        return urlsplit(f"//{header}").hostname or ""
    except ValueError:
        return ""


async def _read_body(receive: Receive) -> Message:
    body = bytearray()
    while (message := await receive())["type"] == "http.request":
        body += message.get("body", b"")
        if len(body) > MAX_BODY_BYTES:
            raise _too_large()
        if not message.get("more_body"):
            return {"type": "http.request", "body": bytes(body)}
    raise ApiError(400, "The connection closed before the body ended.")


def _too_large() -> ApiError:
    return ApiError(413, f"The body is over the limit of {MAX_BODY_BYTES} bytes.")
