"""From settings to the parts of a machine."""

from collections.abc import Iterable

from keyvouch_attest.sim.faults import spoil
from keyvouch_attest.sim.models import PARAVISOR, PARAVISOR_ID_KEY
from keyvouch_attest.sim.settings import TCBS, Settings
from keyvouch_attest.sim.spec import PPCIE_SWITCHES, AzureSpec, GpuSpec, SnpSpec, Spec, TdxSpec

_SNP_SETTINGS = ("product", "report_version", "signing_key", "certificate_table", *TCBS)


def to_spec(settings: Settings) -> Spec:
    image, azure = bytes.fromhex(settings["measurement"]), None
    if settings["tee"].startswith("azure-"):
        azure = AzureSpec(
            vm=settings["serial"], image=image, ak_certificate=settings["ak_certificate"]
        )
    gpus, switches = _devices(settings)
    cpu = _cpu(settings, PARAVISOR if azure else image, on_azure=azure is not None)
    return spoil(Spec(cpu=cpu, azure=azure, gpus=gpus, switches=switches), settings["faults"])


def _cpu(settings: Settings, measurement: bytes, *, on_azure: bool) -> SnpSpec | TdxSpec:
    common = {
        "chip": settings["serial"],
        "measurement": measurement,
        "host_data": bytes.fromhex(settings["host_data"]),
    }
    if settings["tee"].endswith("tdx"):
        own = {name: settings[name] for name in ("quote_version", "evaluation_number")}
        return TdxSpec(**common, **own, measures_boot=not on_azure)
    own = {name: settings[name] for name in _SNP_SETTINGS}
    return SnpSpec(**common, **own, id_key_digest=PARAVISOR_ID_KEY if on_azure else b"")


def _devices(settings: Settings) -> tuple[tuple[GpuSpec, ...], tuple[GpuSpec, ...]]:
    def chips(kind: str, names: Iterable[object]) -> tuple[str, ...]:
        return tuple(f"{settings['serial']}/{kind}/{name}" for name in names)

    architecture, mode = settings["gpu"], settings["gpu_mode"]
    if mode == "auto":
        mode = "mpt" if architecture == "blackwell" and settings["gpus"] > 1 else "spt"
    gpu_chips = chips(architecture, (mark.partition("/")[0] for mark in settings["gpu_marks"]))
    switch_chips = chips("switch", range(PPCIE_SWITCHES if mode == "ppcie" else 0))
    versions = {name: settings[name] for name in ("driver_version", "vbios_version")}
    gpus = (
        GpuSpec(architecture=architecture, chip=chip, mode=mode, peers=switch_chips, **versions)
        for chip in gpu_chips
    )
    switches = (
        GpuSpec(
            architecture="switch",
            chip=chip,
            vbios_version=settings["switch_version"],
            peers=gpu_chips,
            position=position,
        )
        for position, chip in enumerate(switch_chips)
    )
    return tuple(gpus), tuple(switches)
