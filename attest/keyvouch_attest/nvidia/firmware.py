"""What a signed report says of the device's firmware and mode."""

from dataclasses import dataclass

from keyvouch_attest.nvidia.device import SWITCH, Device
from keyvouch_attest.nvidia.report import Field, Report
from keyvouch_attest.pki.cache import SHARED, Cache

_BOARD = (Field.PROJECT, Field.PROJECT_SKU, Field.CHIP_SKU)
_EVERY_FIELD = tuple(map(int, Field))
_GPUS_PER_SWITCH = 8


@dataclass(frozen=True, slots=True)
class Firmware:
    vbios_version: str
    vbios_rim_id: str
    products: tuple[str, ...]  # the names that a RIM may give this chip
    peers: tuple[str, ...]  # a GPU's switches or a switch's GPUs, by PDI
    driver_version: str | None = None
    driver_rim_id: str | None = None
    feature_flag: str | None = None
    protected_pcie: bool | None = None

    @property
    def mode(self) -> str | None:
        if self.protected_pcie:
            return "PPCIE"
        # Only Hopper says that Protected PCIe is off, and it has no other multi-GPU mode.
        return self.feature_flag or (None if self.protected_pcie is None else "SPT")


_known: Cache[Firmware] = Cache(SHARED)


def read_firmware(report: Report, device: Device) -> Firmware:
    if device.architecture == SWITCH:
        return _of_switch(report)
    said = (device.family, *map(report.fields.get, _EVERY_FIELD))
    return _known.get(said) or _known.put(said, said, _of_gpu(report, device))


def _of_switch(report: Report) -> Firmware:
    version = report.text(Field.VBIOS_VERSION).upper()
    return Firmware(
        vbios_version=version,
        vbios_rim_id=f"NV_SWITCH_BIOS_5612_0002_890_{version.replace('.', '')}",
        products=(SWITCH,),
        peers=tuple(pdi.hex() for pdi in report.pdis(Field.GPU_PDIS)[:_GPUS_PER_SWITCH]),
    )


def _of_gpu(report: Report, device: Device) -> Firmware:
    driver, vbios = report.text(Field.DRIVER_VERSION), report.gpu_vbios_version()
    board = "_".join(map(report.text, _BOARD)).upper()
    named = any(report.fields.get(Field.CHIP_NAME, b""))
    chip = report.text(Field.CHIP_NAME).upper() if named else None
    hopper = device.architecture == "HOPPER"
    driver_line = "NV_GPU_DRIVER_GH100" if hopper else f"NV_GPU_CC_DRIVER_{chip or 'GB100'}"
    links = report.pdis(Field.SWITCH_PDIS)
    return Firmware(
        vbios_version=vbios,
        vbios_rim_id=f"NV_GPU_VBIOS_{board}_{vbios.replace('.', '')}",
        products=(chip, device.family) if chip and chip != device.family else (device.family,),
        peers=tuple(sorted({pdi[::-1].hex() for pdi in links if any(pdi)})),
        driver_version=driver,
        driver_rim_id=f"{driver_line}_{driver}",
        feature_flag=report.feature_flag(),
        protected_pcie=report.protected_pcie(),
    )
