"""Intel's signed JSON: the TCB info and the QE identity.

They list a level for every status, so a fault changes the machine and leaves them as they are.
"""

import json
from functools import lru_cache
from typing import Any

from cryptography.hazmat.primitives.asymmetric import ec

from keyvouch_attest.sim import pki
from keyvouch_attest.sim.spec import Condition

FMSPC, PCE_ID, PCE_SVN = bytes.fromhex("90c06f000000"), bytes(2), 13
QE_SIGNER, QE_PRODUCT = pki.derive(32, "QE signer"), 2

# Best first. The advisories are made up, with numbers that Intel is far from using.
_PLATFORM_LEVELS = {
    "UpToDate": [],
    "SWHardeningNeeded": [90001],
    "ConfigurationNeeded": [90002],
    "ConfigurationAndSWHardeningNeeded": [90001, 90002],
    "OutOfDate": [90003],
    "OutOfDateConfigurationNeeded": [90002, 90003],
    "Revoked": [90003, 90004],
}
_MODULE_LEVELS = {"UpToDate": [], "OutOfDate": [90005]}
_QE_LEVELS = {"UpToDate": [], "OutOfDate": [90006]}
_OTHER_FMSPC = bytes.fromhex("b0c06f000000")
_MODULE_MAJOR, _MICROCODE = 1, 3
_MODULE = {"mrsigner": "00" * 48, "attributes": "00" * 8, "attributesMask": "FF" * 8}


def platform_svns(status: str | None) -> bytes:
    """The 16 components in the PCK certificate. Only the first tells the levels apart."""
    return bytes([_svn(_PLATFORM_LEVELS, status), 3, 2, 2, 4, 1, 0, 5]).ljust(16, b"\0")


def module_svns(status: str) -> bytes:
    return bytes([_svn(_MODULE_LEVELS, status), _MODULE_MAJOR, _MICROCODE]).ljust(16, b"\0")


def qe_svn(status: str) -> int:
    return _svn(_QE_LEVELS, status)


@lru_cache(maxsize=64)
def tcb_info(
    key: ec.EllipticCurvePrivateKey, number: int, condition: Condition, window: pki.Window
) -> bytes:
    def platform(status: str) -> dict[str, Any]:
        return {
            "sgxtcbcomponents": [{"svn": svn} for svn in platform_svns(status)],
            "pcesvn": PCE_SVN,
            "tdxtcbcomponents": [{"svn": svn} for svn in (1, 0, _MICROCODE, *bytes(13))],
        }

    module = {"id": f"TDX_{_MODULE_MAJOR:02X}", **_MODULE, "tcbLevels": _by_svn(_MODULE_LEVELS)}
    body = {
        "id": "TDX",
        "version": 3,
        **_dates(window.when(condition)),
        "fmspc": (_OTHER_FMSPC if condition == "swapped" else FMSPC).hex(),
        "pceId": PCE_ID.hex(),
        "tcbType": 0,
        "tcbEvaluationDataNumber": number,
        "tdxModule": _MODULE,
        "tdxModuleIdentities": [module],
        "tcbLevels": [_level(_PLATFORM_LEVELS, each, platform(each)) for each in _PLATFORM_LEVELS],
    }
    return _signed(key, "tcbInfo", body, condition)


@lru_cache(maxsize=64)
def qe_identity(
    key: ec.EllipticCurvePrivateKey, number: int, condition: Condition, window: pki.Window
) -> bytes:
    body = {
        "id": "QE" if condition == "swapped" else "TD_QE",
        "version": 2,
        **_dates(window.when(condition)),
        "tcbEvaluationDataNumber": number,
        "miscselect": "00000000",
        "miscselectMask": "FFFFFFFF",
        "attributes": "11" + "00" * 15,
        "attributesMask": "FB" + "FF" * 7 + "00" * 8,
        "mrsigner": QE_SIGNER.hex().upper(),
        "isvprodid": QE_PRODUCT,
        "tcbLevels": _by_svn(_QE_LEVELS),
    }
    return _signed(key, "enclaveIdentity", body, condition)


def _svn(levels: dict[str, Any], status: str | None) -> int:
    return 0 if status is None else len(levels) - list(levels).index(status)


def _by_svn(levels: dict[str, Any]) -> list[dict[str, Any]]:
    return [_level(levels, status, {"isvsvn": _svn(levels, status)}) for status in levels]


def _level(levels: dict[str, Any], status: str, tcb: dict[str, Any]) -> dict[str, Any]:
    year = 2025 - list(levels).index(status)
    level = {"tcb": tcb, "tcbDate": f"{year}-05-14T00:00:00Z", "tcbStatus": status}
    advisories = [f"INTEL-SA-{number}" for number in levels[status]]
    return level | {"advisoryIDs": advisories} if advisories else level


def _dates(window: pki.Window) -> dict[str, str]:
    form = "%Y-%m-%dT%H:%M:%SZ"
    return {"issueDate": window.start.strftime(form), "nextUpdate": window.end.strftime(form)}


def _signed(
    key: ec.EllipticCurvePrivateKey, name: str, body: dict[str, Any], condition: Condition
) -> bytes:
    if condition == "missing":
        return b""
    text = json.dumps(body, separators=(",", ":"))
    signature = pki.sign_joined(key, text.encode()).hex()
    if condition == "forged":
        text = text.replace('"OutOfDate"', '"UpToDate"')
    return f'{{"{name}":{text},"signature":"{signature}"}}'.encode()
