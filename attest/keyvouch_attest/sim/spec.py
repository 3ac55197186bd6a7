"""Everything that decides a machine's evidence, as data. The defaults are healthy."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

Tcb = Mapping[str, int]
Condition = Literal["good", "missing", "stale", "forged", "revoked", "held"]
RimCondition = Literal["good", "missing", "forged", "expired", "revoked", "untrusted"]


@dataclass(frozen=True, kw_only=True)
class CpuSpec:
    product: str
    report_version: int
    signing_key: str
    certificate_table: bool
    chip: str  # a name, from which the chip id and its keys follow
    measurement: bytes
    host_data: bytes
    current_tcb: Tcb
    reported_tcb: Tcb
    committed_tcb: Tcb
    launch_tcb: Tcb
    vmpl: int = 0
    debug: bool = False
    migration_agent: bool = False
    alias_checked: bool = True
    masked: bool = False
    report_data: bytes | None = None  # in place of the caller's
    bad_signature: bool = False
    certified_tcb: Tcb | None = None  # in place of the reported one
    certified_chip: str | None = None
    expired: bool = False
    crl: Condition = "good"
    untrusted: bool = False


@dataclass(frozen=True, kw_only=True)
class GpuSpec:
    architecture: str
    chip: str  # a name, from which the PDI and its keys follow
    has_peers: bool
    driver_version: str
    vbios_version: str
    nonce: bytes | None = None  # in place of the caller's
    bad_signature: bool = False
    fwid: Literal["good", "wrong", "missing"] = "good"
    bad_measurement: bool = False
    driver_rim: RimCondition = "good"
    driver_rim_version: str | None = None  # in place of the driver's
    ocsp: Condition = "good"  # of the answer about this device alone
    untrusted: bool = False


@dataclass(frozen=True, kw_only=True)
class Spec:
    cpu: CpuSpec
    gpus: tuple[GpuSpec, ...]
    confidential: bool = True
    devtools: bool = False
