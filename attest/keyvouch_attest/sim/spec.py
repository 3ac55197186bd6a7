"""Everything that decides a machine's evidence, as data. The defaults are healthy."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

Tcb = Mapping[str, int]
Condition = Literal["good", "missing", "stale", "forged", "revoked", "held", "swapped"]
RimCondition = Literal["good", "missing", "forged", "expired", "revoked", "untrusted"]

PPCIE_GPUS, PPCIE_SWITCHES = 8, 4


@dataclass(frozen=True, kw_only=True)
class CpuSpec:
    """What AMD's and Intel's processors have in common."""

    chip: str  # a name, from which the chip's identity and its keys follow
    measurement: bytes
    host_data: bytes
    debug: bool = False
    migration_agent: bool = False
    report_data: bytes | None = None  # in place of the caller's
    bad_signature: bool = False
    expired: bool = False  # the chip's certificate
    crl: Condition = "good"  # on TDX, that of the PCK certificates
    untrusted: bool = False


@dataclass(frozen=True, kw_only=True)
class SnpSpec(CpuSpec):
    product: str
    report_version: int
    signing_key: str
    certificate_table: bool
    current_tcb: Tcb
    reported_tcb: Tcb
    committed_tcb: Tcb
    launch_tcb: Tcb
    id_key_digest: bytes = b""
    vmpl: int = 0
    alias_checked: bool = True
    masked: bool = False
    certified_tcb: Tcb | None = None  # in place of the reported one
    certified_chip: str | None = None


@dataclass(frozen=True, kw_only=True)
class TdxSpec(CpuSpec):
    quote_version: int
    evaluation_number: int
    measures_boot: bool = True  # under a paravisor the RTMRs stay zero, and there is no CCEL
    altered_rtmrs: tuple[int, ...] = ()  # each gets one more event
    ccel: Literal["good", "mismatched"] = "good"
    profiling: bool = False
    sept_ve_disabled: bool = True
    service_td: bool = False
    # The level of Intel's lists that each part has reached. None is below them all.
    platform_status: str | None = "UpToDate"
    module_status: str = "UpToDate"
    launch_module_status: str | None = None  # in place of the running module's
    qe_status: str = "UpToDate"
    foreign_module: bool = False
    qe: Literal["good", "bad signature", "unbound", "foreign", "debug"] = "good"
    revoked_authority: Literal["PCK CA", "TCB signer"] | None = None
    root_crl: Condition = "good"
    tcb_info: Condition = "good"
    qe_identity: Condition = "good"


@dataclass(frozen=True, kw_only=True)
class AzureSpec:
    """What Azure's paravisor adds to a CPU."""

    vm: str  # a name, from which the VM's id follows
    image: bytes
    ak_certificate: bool
    secure_boot: bool = True
    altered_pcrs: tuple[int, ...] = ()  # each gets one more event
    unselected_pcrs: tuple[int, ...] = ()
    pcrs_match_digest: bool = True
    key_bound: bool = True
    quoting_vm: str | None = None  # in place of this one
    nonce: bytes | None = None  # in place of the caller's
    fresh_report: bool = True
    bad_signature: bool = False


@dataclass(frozen=True, kw_only=True)
class GpuSpec:
    """A GPU or an NVSwitch."""

    architecture: str
    chip: str  # a name, from which the PDI and its keys follow
    vbios_version: str
    driver_version: str = ""  # a switch has none
    mode: str = "spt"
    peers: tuple[str, ...] = ()  # under Protected PCIe, the chips at the other end of its links
    position: int = 0  # on the board
    nonce: bytes | None = None  # in place of the caller's
    bad_signature: bool = False
    fwid: Literal["good", "wrong", "missing"] = "good"
    bad_measurement: bool = False
    driver_rim: RimCondition = "good"
    driver_rim_version: str | None = None  # in place of the driver's
    vbios_rim: RimCondition = "good"
    ocsp: Condition = "good"  # of the answer about this device alone
    untrusted: bool = False


@dataclass(frozen=True, kw_only=True)
class Spec:
    cpu: SnpSpec | TdxSpec
    azure: AzureSpec | None = None
    gpus: tuple[GpuSpec, ...]
    switches: tuple[GpuSpec, ...] = ()
    confidential: bool = True
    devtools: bool = False
