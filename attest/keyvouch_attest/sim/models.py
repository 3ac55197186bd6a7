"""The hardware that can be simulated, with up-to-date firmware."""

import hashlib
from dataclasses import dataclass

from keyvouch_attest.sim.spec import Tcb


@dataclass(frozen=True, kw_only=True)
class CpuModel:
    cpuid: bytes  # family, model, stepping
    tcb: Tcb
    firmware: bytes  # build, minor, major
    mitigations: int
    platform_info: int  # without the alias check
    root_serial: int
    certified_name: str


CPUS = {
    "Milan": CpuModel(
        cpuid=bytes([0x19, 0x01, 1]),
        tcb={"bootloader": 4, "tee": 0, "snp": 29, "microcode": 222},
        firmware=bytes([42, 55, 1]),
        mitigations=0x1B,
        platform_info=0x05,
        root_serial=0x10000,
        certified_name="Milan-B0",
    ),
    "Genoa": CpuModel(
        cpuid=bytes([0x19, 0x11, 1]),
        tcb={"bootloader": 10, "tee": 0, "snp": 28, "microcode": 86},
        firmware=bytes([49, 55, 1]),
        mitigations=0x0B,
        platform_info=0x05,
        root_serial=0x20000,
        certified_name="Genoa",
    ),
    "Turin": CpuModel(
        cpuid=bytes([0x1A, 0x02, 1]),
        tcb={"fmc": 1, "bootloader": 1, "tee": 1, "snp": 5, "microcode": 81},
        firmware=bytes([65, 55, 1]),
        mitigations=0x0B,
        platform_info=0x47,
        root_serial=0x30000,
        certified_name="Turin",
    ),
}


@dataclass(frozen=True, kw_only=True, eq=False)
class GpuModel:
    family: str
    provisioner: str
    board: tuple[str, str, str]  # project, project SKU, chip SKU
    driver_version: str
    vbios_version: str
    driver_indexes: tuple[int, ...]  # the measurements that each RIM speaks of
    vbios_indexes: tuple[int, ...]
    measurements: int = 64

    @property
    def product(self) -> str:
        """The family as RIMs spell it."""
        return self.family.replace("_", "")


HOPPER = GpuModel(
    family="GH100",
    provisioner="1",
    board=("G520", "0200", "885"),
    driver_version="580.95.05",
    vbios_version="96.00.CF.00.01",
    driver_indexes=(7, *range(21, 41)),
    vbios_indexes=(*range(7), *range(8, 13)),
)
BLACKWELL = GpuModel(
    family="GB100",
    provisioner="00000",
    board=("G525", "0220", "886"),
    driver_version="590.48.01",
    vbios_version="97.00.D9.00.35",
    driver_indexes=tuple(range(40, 62)),
    vbios_indexes=(*range(14), *range(15, 21)),
)
SWITCH = GpuModel(
    family="LS_10",
    provisioner="1",
    board=("5612", "0002", "890"),
    driver_version="",
    vbios_version="96.10.6D.00.01",
    driver_indexes=(),
    vbios_indexes=tuple(range(31)),
    measurements=31,
)
GPUS = {"hopper": HOPPER, "blackwell": BLACKWELL}
DEVICES = GPUS | {"switch": SWITCH}

# Azure's paravisor: its launch measurement, and the digest of the key that signs it on SNP.
PARAVISOR = hashlib.sha384(b"Keyvouch simulated paravisor").digest()
PARAVISOR_ID_KEY = hashlib.sha384(b"Keyvouch simulated paravisor's ID key").digest()
