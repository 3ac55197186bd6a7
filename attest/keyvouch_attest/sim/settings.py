"""What a user chooses about a machine, from arguments or from its settings file."""

import difflib
import hashlib
import re
import secrets
from collections.abc import Iterable, Mapping
from typing import Any, TypedDict

from keyvouch_attest.errors import InputError
from keyvouch_attest.sim.faults import Fault
from keyvouch_attest.sim.models import CPUS, GPUS, SWITCH
from keyvouch_attest.sim.spec import PPCIE_GPUS, Tcb

MAX_GPUS = 8
TCBS = ("current_tcb", "reported_tcb", "committed_tcb", "launch_tcb")
TEES = ("snp", "tdx", "azure-snp", "azure-tdx")
_GPU_MODES = ("auto", "spt", "mpt", "ppcie")
# The hardware that a mode comes with.
_MODE_NEEDS: dict[str, dict[str, Any]] = {
    "mpt": {"gpu": "blackwell"},
    "ppcie": {"gpu": "hopper", "gpus": PPCIE_GPUS},
}
# What goes back to its default when the hardware changes under it.
_DEPENDENTS = {"product": TCBS, "gpu": ("driver_version", "vbios_version")}


class Options(TypedDict, total=False):
    """Each may be left out or None, to keep what the machine has."""

    tee: str | None
    gpus: int | None
    gpu_marks: Iterable[str] | None
    gpu: str | None
    gpu_mode: str | None
    product: str | None
    report_version: int | None
    signing_key: str | None
    certificate_table: bool | None
    quote_version: int | None
    evaluation_number: int | None
    ak_certificate: bool | None
    serial: str | None
    measurement: bytes | str | None
    host_data: bytes | str | None
    driver_version: str | None
    vbios_version: str | None
    switch_version: str | None
    current_tcb: Tcb | None
    reported_tcb: Tcb | None
    committed_tcb: Tcb | None
    launch_tcb: Tcb | None
    faults: Iterable[Fault | str] | None


Settings = dict[str, Any]  # every option, checked, in the form that TOML holds


def new_serial() -> str:
    return secrets.token_hex(8)


def settle(options: Mapping[str, Any], base: Settings | None = None) -> Settings:
    """Check options, and fill the gaps from `base` or with healthy defaults."""
    given = {name: value for name, value in options.items() if value is not None}
    for name in given.keys() - Options.__annotations__.keys():
        raise InputError(f"unknown setting {name!r}{_suggestion(name, Options.__annotations__)}")
    kept = dict(base or {})
    if "gpu_mode" in given:
        given["gpu_mode"] = _choice("gpu_mode", given["gpu_mode"], _GPU_MODES)
        given = _MODE_NEEDS.get(given["gpu_mode"], {}) | given
    for name, choices, default in (("product", CPUS, "Genoa"), ("gpu", GPUS, "hopper")):
        given[name] = _choice(name, given.get(name, kept.get(name, default)), choices)
        if given[name] != kept.get(name):
            kept = {key: value for key, value in kept.items() if key not in _DEPENDENTS[name]}
    values = _defaults(given["product"], given["gpu"]) | kept
    tcbs = {name: _tcb(name, given.get(name, {}), values[name]) for name in TCBS}
    settings = _checked(values | given) | tcbs
    return settings | {"gpu_mode": _fitting_mode(settings, asked="gpu_mode" in given)}


def _fitting_mode(settings: Settings, *, asked: bool) -> str:
    mode: str = settings["gpu_mode"]
    for name, needed in _MODE_NEEDS.get(mode, {}).items():
        if settings[name] != needed:
            if asked:
                raise InputError(f"gpu_mode {mode} needs {name} = {needed}, not {settings[name]}")
            return "auto"  # the old mode goes with the old GPUs
    return mode


def _defaults(product: str, gpu: str) -> Settings:
    return {
        "serial": new_serial(),
        "faults": [],
        "tee": "snp",
        "quote_version": 4,
        "evaluation_number": 20,
        "report_version": 5,
        "signing_key": "vcek",
        "certificate_table": False,
        "ak_certificate": False,
        "measurement": hashlib.sha384(b"Keyvouch simulated guest image").digest(),
        "host_data": bytes(32),
        "gpus": 0,
        "gpu_marks": [],
        "gpu_mode": "auto",
        "switch_version": SWITCH.vbios_version,
        "driver_version": GPUS[gpu].driver_version,
        "vbios_version": GPUS[gpu].vbios_version,
    } | dict.fromkeys(TCBS, CPUS[product].tcb)


def _checked(values: Settings) -> Settings:
    def text(name: str, pattern: str, form: str) -> str:
        return _text(name, values[name], pattern, form)

    def bios(name: str) -> str:
        return text(name, r"[0-9a-f]{2}(\.[0-9a-f]{2}){4}", "like 96.00.CF.00.01").upper()

    def digest(name: str, size: int) -> str:
        value = values[name].hex() if isinstance(values[name], bytes) else values[name]
        return _text(name, value, f"[0-9a-f]{{{2 * size}}}", f"{size} bytes in hex")

    def flag(name: str) -> object:
        if not isinstance(values[name], bool):
            raise InputError(f"{name} must be true or false")
        return values[name]

    return {
        "serial": text("serial", r"[a-z0-9._-]{1,64}", "up to 64 of a-z 0-9 . _ -"),
        "faults": _faults(values["faults"]),
        "tee": _choice("tee", values["tee"], TEES),
        "quote_version": _number("quote_version", values["quote_version"], 4, 5),
        "evaluation_number": _number("evaluation_number", values["evaluation_number"], 2, 9999),
        "product": values["product"],
        "report_version": _number("report_version", values["report_version"], 2, 5),
        "signing_key": _choice("signing_key", values["signing_key"], ("vcek", "vlek")),
        "certificate_table": flag("certificate_table"),
        "ak_certificate": flag("ak_certificate"),
        "measurement": digest("measurement", 48),
        "host_data": digest("host_data", 32),
        "gpus": (gpus := _number("gpus", values["gpus"], 0, MAX_GPUS)),
        "gpu_marks": _marks(values["gpu_marks"], gpus),
        "gpu": values["gpu"],
        "gpu_mode": values["gpu_mode"],
        "driver_version": text(
            "driver_version", r"[0-9]{1,4}(\.[0-9]{1,4}){1,2}", "like 580.95.05"
        ),
        "vbios_version": bios("vbios_version"),
        "switch_version": bios("switch_version"),
    }


def _marks(given: object, count: int) -> list[str]:
    """For each GPU "chip/resets". The list is cut, or filled with the first unused chips."""
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise InputError('gpu_marks must be a list, such as ["0/0", "1/0"]')
    marks = [_text("gpu_marks", mark, r"[a-z0-9]{1,16}/[0-9]{1,9}", "like 0/0") for mark in given]
    chips = {mark.partition("/")[0] for mark in marks}
    if len(chips) != len(marks):
        raise InputError("gpu_marks names one chip twice")
    return [*marks, *(f"{n}/0" for n in range(MAX_GPUS) if str(n) not in chips)][:count]


def _faults(names: object) -> list[Fault]:
    if isinstance(names, str) or not isinstance(names, Iterable):
        raise InputError('faults must be a list, such as ["debug"]')
    known = {fault.value: fault for fault in Fault}
    chosen = [str(name).strip().lower().replace("_", "-") for name in names]
    for name in chosen:
        if name not in known:
            raise InputError(f"unknown fault {name[:64]!r}{_suggestion(name, known)}")
    return [fault for fault in Fault if fault in chosen]


def _tcb(name: str, changes: object, tcb: Tcb) -> Tcb:
    if not isinstance(changes, Mapping):
        raise InputError(f"{name} must be a table of {', '.join(tcb)}")
    return dict(tcb) | {
        _choice(f"each part of {name}", part, tcb): _number(f"{name}.{part}", level, 0, 255)
        for part, level in changes.items()
    }


def _choice(name: str, value: object, choices: Iterable[str]) -> str:
    for choice in choices:
        if str(value).strip().lower() == choice.lower():
            return choice
    raise InputError(f"{name} must be one of {', '.join(choices)}, not {value!r:.64}")


def _number(name: str, value: object, low: int, high: int) -> int:
    if type(value) is not int or not low <= value <= high:
        raise InputError(f"{name} must be a whole number from {low} to {high}, not {value!r:.64}")
    return value


def _text(name: str, value: object, pattern: str, form: str) -> str:
    if not isinstance(value, str) or not re.fullmatch(pattern, value.strip().lower()):
        raise InputError(f"{name} must be {form}, not {value!r:.64}")
    return value.strip().lower()


def _suggestion(name: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(name[:64].lower(), known, n=1)
    guess = f"did you mean {close[0]}? The" if close else "the"
    return f"; {guess} choices are {', '.join(known)}"
