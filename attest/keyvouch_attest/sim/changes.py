"""The changes to a spec that faults are made of."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from keyvouch_attest.sim.spec import SnpSpec, Spec, TdxSpec

OLD_DRIVER = "535.104.05"
OTHER_DRIVER = "570.124.06"


@dataclass(frozen=True)
class Change:
    """Something done to any machine that has what it needs. `a | b` does the first that fits."""

    needs: str
    fits: Callable[[Spec], object]
    apply: Callable[[Spec], Spec]

    def __or__(self, other: "Change") -> "Change":
        return Change(
            " or ".join(dict.fromkeys((self.needs, other.needs))),
            lambda spec: self.fits(spec) or other.fits(spec),
            lambda spec: (self if self.fits(spec) else other).apply(spec),
        )


def _altered(part: Any, values: Mapping[str, Any]) -> Any:
    """A value may be a function of the part."""
    return replace(part, **{k: v(part) if callable(v) else v for k, v in values.items()})


def _of(name: str, needs: str, fits: Callable[[Spec], object]) -> Callable[..., Change]:
    """Changes to one part of the spec. Of several devices they spoil the last, which a check
    that stops at the first would miss."""

    def apply(spec: Spec, values: Mapping[str, Any]) -> Spec:
        old = getattr(spec, name)
        new: Any
        if isinstance(old, tuple):
            new = (*old[:-1], _altered(old[-1], values))
        else:
            new = _altered(old, values)
        return replace(spec, **{name: new})

    return lambda **values: Change(needs, fits, lambda spec: apply(spec, values))


def _is_tdx(spec: Spec, versions: tuple[int, ...] = (4, 5)) -> bool:
    return isinstance(spec.cpu, TdxSpec) and spec.cpu.quote_version in versions


_GPU, _PPCIE = "a machine with a GPU", "Protected PCIe"

cpu = _of("cpu", "a CPU", lambda spec: True)
snp = _of("cpu", "an SEV-SNP CPU", lambda spec: isinstance(spec.cpu, SnpSpec))
vcek = _of(  # a VLEK names no chip, and its reports carry no chip id
    "cpu", "an SEV-SNP CPU with a VCEK", lambda spec: getattr(spec.cpu, "signing_key", "") == "vcek"
)
tdx = _of("cpu", "a TDX CPU", _is_tdx)
tdx_v5 = _of("cpu", "TDX quote version 5", lambda spec: _is_tdx(spec, (5,)))
plain_tdx = _of(
    "cpu", "TDX without Azure's paravisor", lambda spec: _is_tdx(spec) and not spec.azure
)
paravisor = _of("cpu", "an Azure VM", lambda spec: spec.azure)
snp_paravisor = _of("cpu", "an Azure VM", lambda spec: spec.azure and isinstance(spec.cpu, SnpSpec))
azure = _of("azure", "an Azure VM", lambda spec: spec.azure)
gpu = _of("gpus", _GPU, lambda spec: spec.gpus)
linked_gpu = _of("gpus", _PPCIE, lambda spec: spec.switches)
gpu_among_others = _of(
    "gpus",
    "GPUs in a multi-GPU mode",
    lambda spec: len(spec.gpus) > 1 and spec.gpus[-1].mode != "spt",
)
switch = _of("switches", _PPCIE, lambda spec: spec.switches)


def with_gpus(**values: Any) -> Change:
    return Change(_GPU, lambda spec: spec.gpus, lambda spec: _altered(spec, values))


def with_switches(**values: Any) -> Change:
    return Change(_PPCIE, lambda spec: spec.switches, lambda spec: _altered(spec, values))


def inverted(field: str) -> Callable[[Any], bytes]:
    return lambda part: bytes(byte ^ 0xFF for byte in getattr(part, field))


def older(field: str) -> Change:
    def halved(part: SnpSpec) -> dict[str, int]:
        tcb = getattr(part, field)
        return {**tcb, "snp": tcb["snp"] // 2}

    return snp(**{field: halved})


def neighbouring_tcb(part: SnpSpec) -> dict[str, int]:
    return {**part.reported_tcb, "microcode": part.reported_tcb["microcode"] ^ 1}


def other_chip(part: Any) -> str:
    return f"{part.chip}/other"


def other_peer(part: Any) -> tuple[str, ...]:
    return (*part.peers[:-1], f"{part.peers[-1]}/other")


def rtmr(index: int) -> Change:
    return plain_tdx(altered_rtmrs=lambda part: (*part.altered_rtmrs, index))


def repeated(devices: tuple[Any, ...]) -> tuple[Any, ...]:
    others = devices[:-1] or devices
    return others + others[:1]


def old_driver(spec: Spec) -> tuple[Any, ...]:
    return tuple(replace(each, driver_version=OLD_DRIVER) for each in spec.gpus)


def old_vbios(part: Any) -> str:
    return f"{part.vbios_version[:5]}.30.00.01"


def other_driver(part: Any) -> str:
    return OLD_DRIVER if part.driver_version == OTHER_DRIVER else OTHER_DRIVER
