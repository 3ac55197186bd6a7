"""A first policy, written from a machine that the owner trusts."""

import json
import re
from typing import Any

from keyvouch_attest.errors import InputError
from keyvouch_attest.machine import VerifiedMachine
from keyvouch_attest.platforms import NVIDIA, CpuPlatform, by_accelerator, platform_of

_PREAMBLE = """\
# Drafted from one machine's evidence, so it trusts whatever that machine ran.
# Compare the measurement with your own build of the image, and the floors with vendor bulletins.
"""
_NOTES = {
    "simulator_roots": "SIMULATED hardware, which protects nothing. For test keys only.",
    "machines": 'Add your other chips, or write "any" to accept every genuine one.',
    "count": 'A number, or a range such as "4-8".',
    "min_evaluation": "Intel's TCB evaluation number. Under a higher one, less is up to date.",
    "pcrs": "These identify the guest. The launch measurement identifies only Azure's paravisor.",
}
_LONGEST_LINE = 160


def draft_policy(machine: VerifiedMachine) -> str:
    """TOML that admits this machine and little else. It never holds a waiver."""
    platform = platform_of(machine.cpu)
    if not isinstance(platform, CpuPlatform):
        raise InputError(f"{platform.kind} evidence is not a CPU's")
    top: dict[str, Any] = {"lease": "1h"}
    if machine.simulator_roots:
        top["simulator_roots"] = sorted(machine.simulator_roots)
    cpu = {"tee": platform.kind, **platform.rules().draft(machine.cpu)}
    sections = {_PREAMBLE: top, "[[cpu]]": cpu}
    for each, devices in {NVIDIA: [], **by_accelerator(machine.devices)}.items():
        heading = "[gpus]" if each is NVIDIA else f"[accelerators.{_key(each.kind)}]"
        sections[heading] = each.rules().draft(devices)
    lines = []
    for heading, table in sections.items():
        lines.append(heading)
        for name, value in table.items():
            if name in _NOTES and not heading.startswith("[accelerators."):
                lines.append(f"# {_NOTES[name]}")
            lines += _assign(name, value)
        lines.append("")
    return "\n".join(lines)


def _assign(name: str, value: Any) -> list[str]:
    """Several hashes get a line each."""
    line = f"{name} = {_inline(value)}"
    if len(line) <= _LONGEST_LINE or not isinstance(value, dict | list) or len(value) == 1:
        return [line]
    if isinstance(value, dict):
        return [f"{name}.{_key(key)} = {_inline(item)}" for key, item in value.items()]
    return [f"{name} = [", *(f"    {_inline(item)}," for item in value), "]"]


def _key(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else json.dumps(name)


def _inline(value: Any) -> str:
    # tomli-w writes neither comments nor inline tables. JSON's other values are valid TOML.
    if isinstance(value, dict):
        pairs = (f"{_key(name)} = {_inline(item)}" for name, item in value.items())
        return "{ " + ", ".join(pairs) + " }"
    return json.dumps(value)
