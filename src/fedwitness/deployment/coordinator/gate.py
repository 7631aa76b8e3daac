"""The public port: Flower's routes for nodes and no others, for keys on the roster and no others."""

import asyncio
import time
from base64 import b64decode
from collections import defaultdict
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

from cryptography.exceptions import InvalidSignature
from fastapi import FastAPI
from google.protobuf.message import DecodeError
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware, RequestResponseEndpoint
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.types import Message, Receive, Scope, Send

from fedwitness.deployment.common import site_keys
from fedwitness.deployment.common.probe import (
    FLOWER,
    HELLO,
    KEY_HEADER,
    PROCESS_HEADER,
    SIGNATURE_HEADER,
    TIME_HEADER,
    Hello,
)
from fedwitness.deployment.coordinator.connections import Peer
from fedwitness.deployment.coordinator.link import Link, node_id_of
from fedwitness.deployment.coordinator.link_grid import LinkGrid
from fedwitness.deployment.coordinator.refusals import Doorkeeper
from fedwitness.deployment.coordinator.unpacking import is_plain
from fedwitness.errors import InputError
from fedwitness.flower._internals import (
    FLEET_ROUTES,
    HEARTBEAT_DEFAULT_INTERVAL,
    PROTOBUF_REQUEST_TYPES,
    SYSTEM_TIME_TOLERANCE,
    TIMESTAMP_TOLERANCE,
    NodeAuthMiddleware,
    ProtobufTranslationMiddleware,
    http_error_translator,
    router,
)

ROUTES = {HELLO, *FLEET_ROUTES}  # our own list: a route that Flower adds or renames stays closed
MAX_REQUEST_BYTES = 8 << 20  # Flower sends arrays in chunks of 5 MiB
HOLD_SECONDS = 20  # a SuperNode waits 30 for an answer
HOLD_STEP = 0.05


class _Translation(ProtobufTranslationMiddleware):
    """Lets go of each request's content. Starlette leaves it in a cycle, where uploads would pile up."""

    async def dispatch(self, request: Request, call_next: RequestResponseEndpoint) -> Response:
        try:
            return await super().dispatch(request, call_next)
        finally:
            vars(request).pop("_body", None)
            request.state.protobuf_request = None


def fleet_app(link: Link) -> FastAPI:
    """Build the SuperLink's app without its control and runtime routes, which need no login."""
    for path, expected in FLEET_ROUTES.items():
        if getattr(PROTOBUF_REQUEST_TYPES.get(("POST", path)), "__name__", None) != expected:
            raise InputError(
                f"Flower {FLOWER} has changed {path}, so replies cannot be checked. Install the version of "
                "Flower that fedwitness asks for."
            )
    middleware = [
        Middleware(BaseHTTPMiddleware, dispatch=http_error_translator),
        Middleware(_Translation),
        Middleware(NodeAuthMiddleware),
    ]
    app = FastAPI(openapi_url=None, middleware=middleware)
    app.state.linkstate_factory, app.state.enable_supernode_auth = link.factory, True
    app.include_router(router)
    return app


class Gate:
    """The ASGI app that admits sites' requests. `grid` is None if the ServerApp is in another process."""

    def __init__(
        self, link: Link, grid: LinkGrid | None, reply_limit: Callable[[], int], hello: Callable[[str], Hello]
    ) -> None:
        self._link, self._grid, self._reply_limit, self._hello = link, grid, reply_limit, hello
        self._fleet = fleet_app(link)
        self._uploads: dict[int, dict[str, int]] = defaultdict(dict)  # sizes by object: a retry counts once
        self._uploaded: dict[int, int] = defaultdict(int)
        self._polls: dict[int, int] = defaultdict(int)
        self.closing, self.doorkeeper = False, Doorkeeper(link.folder)
        self.recognise: Callable[[Peer, str], None] = lambda peer, site: None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            if request.method != "POST" or scope["path"] not in ROUTES:
                raise HTTPException(404)
            name, node = self._authenticate(request)  # before a byte of the body is kept
            self.recognise(tuple(scope["client"]), name)
            if scope["path"] == HELLO:
                if process := request.headers.get(PROCESS_HEADER):
                    self.doorkeeper.greeted(name, process, scope["client"][0])
                return await JSONResponse(self._hello(name).model_dump())(scope, receive, send)
            body = await self._read(request, node)
            await self._prepare(FLEET_ROUTES[scope["path"]], request, node, body)
        except HTTPException as refusal:
            response = PlainTextResponse(refusal.detail, refusal.status_code, {"connection": "close"})
            return await response(scope, receive, send)
        except ClientDisconnect:
            return None
        unread = [{"type": "http.request", "body": body, "more_body": False}]

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        return await self._fleet(scope, replay, send)

    def _authenticate(self, request: Request) -> tuple[str, int]:
        address = request.scope["client"][0]
        try:
            roster, names = self._link.follow_roster()
        except (InputError, OSError):
            raise HTTPException(503) from None
        try:
            key, signed_at = b64decode(request.headers[KEY_HEADER]), request.headers[TIME_HEADER]
            name, signature = names[key], b64decode(request.headers[SIGNATURE_HEADER])
            site_keys.verify(key, signed_at.encode(), signature)
            age = (datetime.now(UTC) - datetime.fromisoformat(signed_at)).total_seconds()
        except (InvalidSignature, KeyError, ValueError, TypeError):
            self.doorkeeper.refused_stranger(request.headers.get(KEY_HEADER, ""), address)
            raise HTTPException(401, "unknown") from None
        if roster.sites[name].revoked:
            self.doorkeeper.note("revoked", address, name)
            raise HTTPException(401, "revoked")
        if not -SYSTEM_TIME_TOLERANCE < age < TIMESTAMP_TOLERANCE + SYSTEM_TIME_TOLERANCE:
            self.doorkeeper.note("clock", address, name)
            raise HTTPException(401, "clock")
        return name, node_id_of(key)

    async def _read(self, request: Request, node: int) -> bytes:
        parts, size = [], 0
        async for part in request.stream():
            parts.append(part)
            size += len(part)
            if size > MAX_REQUEST_BYTES:
                raise self._refusal(node, 413, f"a request is larger than {MAX_REQUEST_BYTES} bytes")
        return b"".join(parts)

    async def _prepare(self, kind: str, request: Request, node: int, body: bytes) -> None:
        request_type = PROTOBUF_REQUEST_TYPES["POST", request.scope["path"]]
        try:
            if kind == "PullMessagesRequest":
                await self._hold(request, node)
            elif kind == "PushMessagesRequest":
                self._count(node, self._check_reply(node, request_type.FromString(body)), len(body))
            elif kind == "PushObjectRequest":
                self._count(node, "object " + request_type.FromString(body).object_id, len(body))
        except DecodeError:
            raise HTTPException(400) from None

    async def _hold(self, request: Request, node: int) -> None:
        """Answer when there is work. A SuperNode that is told of none sleeps for 3 seconds."""
        self._polls[node] += 1
        poll, seen, until = self._polls[node], -1, time.monotonic() + HOLD_SECONDS
        self._uploads[node], self._uploaded[node] = {}, 0
        self._link.acknowledge_node_heartbeat(node, HEARTBEAT_DEFAULT_INTERVAL)
        if self._grid:
            await run_in_threadpool(self._grid.node_is_idle, node)
        while not self.closing and time.monotonic() < until and self._polls[node] == poll:
            if seen != (seen := self._link.posted) and self._link.has_mail(node):
                break
            await asyncio.sleep(HOLD_STEP)
        if self._polls[node] != poll or await request.is_disconnected():
            raise HTTPException(503)  # whoever asked is gone, and must not take the message along

    def _check_reply(self, node: int, request: Any) -> str:
        """Flower would let a node answer for another, or send as the server."""
        if len(request.messages_list) == len(request.message_object_trees) == 1:
            claim, tree = request.messages_list[0].metadata, request.message_object_trees[0]
            its_own = claim.src_node_id == node and claim.reply_to_message_id
            if its_own and claim.message_id == tree.object_id and is_plain(tree):
                return "message " + claim.message_id
        raise self._refusal(node, 400, "the reply is malformed, or claims to come from another node")

    def _count(self, node: int, part: str, size: int) -> None:
        self._uploaded[node] += max(0, size - self._uploads[node].get(part, 0))
        if self._uploaded[node] > (limit := self._reply_limit()):
            raise self._refusal(node, 413, f"the reply is larger than the limit of {limit} bytes")
        self._uploads[node][part] = max(size, self._uploads[node].get(part, 0))

    def _refusal(self, node: int, status: int, reason: str) -> HTTPException:
        if self._grid:
            self._grid.refuse_reply(node, reason)
        return HTTPException(status, reason)
