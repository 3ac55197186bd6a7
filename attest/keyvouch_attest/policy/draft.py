"""A first policy, written from a machine that the owner trusts."""

import json
from typing import Any

from keyvouch_attest.machine import VerifiedMachine
from keyvouch_attest.policy.document import typed_parts
from keyvouch_attest.policy.gpus import GpuRules
from keyvouch_attest.policy.snp import SnpRules

_PREAMBLE = """\
# Drafted from one machine's evidence, so it trusts whatever that machine ran.
# Compare the measurement with your own build of the image, and the floors with vendor bulletins.
"""
_NOTES = {
    "simulator_roots": "SIMULATED hardware, which protects nothing. For test keys only.",
    "machines": 'Add your other chips, or write "any" to accept every genuine one.',
    "count": 'A number, or a range such as "4-8".',
}


def draft_policy(machine: VerifiedMachine) -> str:
    """TOML that admits this machine and little else. It never holds a waiver."""
    cpu, devices = typed_parts(machine)
    top: dict[str, Any] = {"lease": "1h"}
    if machine.simulator_roots:
        top["simulator_roots"] = sorted(machine.simulator_roots)
    sections = {_PREAMBLE: top, "[[cpu]]": SnpRules.draft(cpu), "[gpus]": GpuRules.draft(devices)}
    lines = []
    for heading, table in sections.items():
        lines.append(heading)
        for name, value in table.items():
            if name in _NOTES:
                lines.append(f"# {_NOTES[name]}")
            lines.append(f"{name} = {_inline(value)}")
        lines.append("")
    return "\n".join(lines)


def _inline(value: Any) -> str:
    # tomli-w writes neither comments nor inline tables. JSON's other values are valid TOML.
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{name} = {_inline(item)}" for name, item in value.items()) + " }"
    return json.dumps(value)
