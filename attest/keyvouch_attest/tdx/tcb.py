"""A platform's TCB status, by Intel's rules."""

from collections.abc import Iterable
from datetime import datetime
from typing import NamedTuple

from keyvouch_attest.pki.refusals import refusal
from keyvouch_attest.tdx.documents import REVOKED, Level, QeIdentity, TcbInfo
from keyvouch_attest.tdx.layout import BODY_FIELDS, QE_FIELDS

UP_TO_DATE, _OUT_OF_DATE = "UpToDate", "OutOfDate"
_OUT_OF_DATE_CONFIGURATION = "OutOfDateConfigurationNeeded"
# What a platform's status becomes when its TDX module or QE is out of date.
_LOWERED = {
    UP_TO_DATE: _OUT_OF_DATE,
    "SWHardeningNeeded": _OUT_OF_DATE,
    "ConfigurationNeeded": _OUT_OF_DATE_CONFIGURATION,
    "ConfigurationAndSWHardeningNeeded": _OUT_OF_DATE_CONFIGURATION,
    _OUT_OF_DATE: _OUT_OF_DATE,
    _OUT_OF_DATE_CONFIGURATION: _OUT_OF_DATE_CONFIGURATION,
    REVOKED: REVOKED,
}
_COMPONENT_STATUSES = (UP_TO_DATE, _OUT_OF_DATE, REVOKED)
_QE_NUMBERS = ("isv_prod_id", "isv_svn")
# From tee_tcb_svn to seam_attributes: all that a body says of the TDX module.
MODULE_FIELDS = slice(0, BODY_FIELDS["seam_attributes"].stop)


class Firmware(NamedTuple):
    """What a quote and its PCK certificate say of the platform."""

    sgx_svns: bytes
    pce_svn: int
    module: bytes  # MODULE_FIELDS of the body
    running: bytes  # tee_tcb_svn2; empty in a TD 1.0 body


class Tcb(NamedTuple):
    status: str
    advisories: tuple[str, ...]
    date: datetime
    platform: str
    tdx_module: str | None
    qe: str


Levels = tuple[Level, Level | None]  # of the platform and of the TDX module


def platform_levels(info: TcbInfo, firmware: Firmware) -> tuple[Levels, ...]:
    """At launch and, if the quote says so, now."""
    launch = firmware.module[BODY_FIELDS["tee_tcb_svn"]]
    return tuple(
        (_platform_level(info, firmware, svns), _module_level(info, firmware, svns))
        for svns in (launch, firmware.running)
        if svns
    )


def qe_level(identity: QeIdentity, report: bytes) -> Level:
    """`report` is the QE report, up to its report data."""
    product, svn = (int.from_bytes(report[QE_FIELDS[n]], "little") for n in _QE_NUMBERS)
    agrees = {
        "mr_signer": report[QE_FIELDS["mr_signer"]] == identity.signer,
        "isv_prod_id": product == identity.product,
    }
    for name, (mask, value) in identity.masked.items():
        found = report[QE_FIELDS[name]]
        masked = bytes(a & b for a, b in zip(found, mask, strict=False))
        agrees[name] = len(mask) == len(found) and masked == value
    if differing := [name for name, same in agrees.items() if not same]:
        message = "the quoting enclave is not the one that Intel describes"
        raise refusal("tdx.qe_mismatch", message, f"another {' and '.join(differing)}")
    return _highest(identity.levels, svn, "the quoting enclave")


def combine(info: TcbInfo, firmware: Firmware, identity: QeIdentity, report: bytes) -> Tcb:
    """The caller has refused firmware that any one level revokes."""
    qe = qe_level(identity, report)
    each = platform_levels(info, firmware)
    status, running = _status(*each[0], qe), _status(*each[-1], qe)
    if status.startswith(_OUT_OF_DATE) and not running.startswith(_OUT_OF_DATE):
        configuration = "ConfigurationNeeded" if "Configuration" in status + running else ""
        status = f"TDRelaunchAdvised{configuration}"
    platform, module = each[0]
    levels = [level for level in (platform, module, qe) if level]
    return Tcb(
        status=status,
        advisories=tuple(sorted({name for level in levels for name in level.advisories})),
        date=min(level.date for level in levels),
        platform=platform.status,
        tdx_module=module.status if module else None,
        qe=qe.status,
    )


def _status(platform: Level, module: Level | None, qe: Level) -> str:
    behind = any(level and level.status != UP_TO_DATE for level in (module, qe))
    return _LOWERED[platform.status] if behind else platform.status


def _platform_level(info: TcbInfo, firmware: Firmware, svns: bytes) -> Level:
    # A module with a major version is judged by its own levels, not by the first two SVNs.
    first = 2 if svns[1] else 0
    for level in info.levels:
        if (
            firmware.pce_svn >= level.svn
            and _reaches(firmware.sgx_svns, level.sgx_svns)
            and _reaches(svns[first:], level.tdx_svns[first:])
        ):
            return _known(level, _LOWERED, "the platform")
    found = f"SGX {firmware.sgx_svns.hex()}, PCE {firmware.pce_svn}, TDX {svns.hex()}"
    raise refusal("tdx.no_tcb_level", "the platform is below every TCB level of Intel's", found)


def _module_level(info: TcbInfo, firmware: Firmware, svns: bytes) -> Level | None:
    svn, major = svns[:2]
    module = info.modules.get(f"TDX_{major:02X}" if major else "")
    if module is None:
        message = "Intel's TCB info does not list this TDX module"
        raise refusal("tdx.module_unknown", message, f"major version {major}")
    found = (firmware.module[BODY_FIELDS[name]] for name in ("mr_signer_seam", "seam_attributes"))
    if tuple(found) != (module.signer, module.attributes):
        message = "the TDX module has another signer or attributes than Intel's"
        raise refusal("tdx.module_mismatch", message)
    return _highest(module.levels, svn, "the TDX module") if major else None


def _reaches(found: bytes, least: bytes) -> bool:
    return len(found) == len(least) and all(map(int.__ge__, found, least))


def _highest(levels: Iterable[Level], svn: int, what: str) -> Level:
    for level in levels:
        if level.svn <= svn:
            return _known(level, _COMPONENT_STATUSES, what)
    raise refusal("tdx.no_tcb_level", f"{what} is below every TCB level of Intel's", f"SVN {svn}")


def _known(level: Level, statuses: Iterable[str], what: str) -> Level:
    if level.status not in statuses:
        raise refusal("tdx.unknown_status", f"Intel gives {what} an unknown status", level.status)
    return level
