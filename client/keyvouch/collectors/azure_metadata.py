"""What only Azure's host can add to a report. The verifier checks all of it."""

import base64
import json
from typing import Any

import httpx

from keyvouch.collectors.system import try_again
from keyvouch_attest.pki.der import split

_SECONDS = 10
_MOST_BYTES = 256 << 10
_FAILURES = (httpx.HTTPError, ValueError, KeyError, TypeError, AttributeError, RecursionError)


def amd_certificates(address: str, reported_tcb: bytes) -> dict[str, bytes]:
    """None if the host has none for this firmware: the broker can get them from AMD."""
    try:
        answer = _ask("GET", f"{address}/metadata/THIM/amd/certification")
        if int(answer["tcbm"], 16) != int.from_bytes(reported_tcb, "little"):
            return {}
        (vcek,) = split(answer["vcekCert"].encode())
        return {"vcek.der": vcek, "chain.pem": answer["certificateChain"].encode()}
    except _FAILURES:
        return {}


def td_quote(address: str, td_report: bytes) -> bytes:
    body = {"report": base64.urlsafe_b64encode(td_report).rstrip(b"=").decode()}
    try:
        return base64.urlsafe_b64decode(
            _ask("POST", f"{address}/acc/tdquote", body)["quote"] + "=="
        )
    except _FAILURES as error:
        message = "Azure's metadata service gave no TD quote"
        raise try_again("guest.host", message, f"{type(error).__name__}: {error}"[:200]) from None


def _ask(method: str, url: str, body: object = None) -> Any:
    """Through no proxy, and after no redirect."""
    headers = {"Metadata": "true", "Accept-Encoding": "identity"}
    options: dict[str, Any] = {"timeout": _SECONDS, "trust_env": False, "follow_redirects": False}
    with httpx.stream(method, url, headers=headers, json=body, **options) as response:
        if response.status_code != httpx.codes.OK:
            raise ValueError(f"HTTP status {response.status_code}")
        received = bytearray()
        for chunk in response.iter_raw():
            received += chunk
            if len(received) > _MOST_BYTES:
                raise ValueError(f"an answer of over {_MOST_BYTES:,} bytes")
    return json.loads(received)
