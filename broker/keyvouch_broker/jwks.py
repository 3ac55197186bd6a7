"""The one page that the broker serves over HTTPS: the keys that sign its tokens."""

import asyncio
import contextlib
import json
import ssl
from collections.abc import Callable
from typing import Any

import h11

from keyvouch_attest.errors import InputError
from keyvouch_attest.profile import host_of

PATH = "/.well-known/jwks.json"
_PATIENCE_SECONDS = 5
_READ_BYTES = 8192

_Document = Callable[[], dict[str, Any]]


async def start(listen: str, context: ssl.SSLContext, document: _Document) -> asyncio.Server:
    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, h11.ProtocolError):
            async with asyncio.timeout(_PATIENCE_SECONDS):
                await _exchange(reader, writer, document)

    try:
        return await asyncio.start_server(
            answer,
            host_of(listen),
            int(listen.rpartition(":")[2]),
            ssl=context,
            ssl_handshake_timeout=_PATIENCE_SECONDS,
            ssl_shutdown_timeout=_PATIENCE_SECONDS,
        )
    except OSError as error:
        raise InputError(f"cannot listen on {listen}: {error.strerror}") from None


async def _exchange(
    reader: asyncio.StreamReader, writer: asyncio.StreamWriter, document: _Document
) -> None:
    http = h11.Connection(h11.SERVER)
    while (request := http.next_event()) is h11.NEED_DATA:
        http.receive_data(await reader.read(_READ_BYTES))
    if not isinstance(request, h11.Request):
        return
    found = (request.method, request.target) == (b"GET", PATH.encode())
    body = json.dumps(document()).encode() if found else b""
    headers = [
        ("Content-Type", "application/jwk-set+json"),
        ("Content-Length", str(len(body))),
        ("Cache-Control", "max-age=60"),
        ("Connection", "close"),
    ]
    for event in (h11.Response(status_code=200 if found else 404, headers=headers), h11.Data(body)):
        writer.write(http.send(event))
    await writer.drain()
