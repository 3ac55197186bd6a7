"""`keyvouch evidence`: look at attestation evidence without a broker."""

import json
from collections.abc import Iterator
from dataclasses import asdict
from datetime import UTC, date, datetime, time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from keyvouch.cli.common import JsonFlag, SimulatorOption, group, print_json, say
from keyvouch_attest.errors import InputError, Reason

if TYPE_CHECKING:
    from keyvouch_attest.evidence import Verified

app = group("Work with attestation evidence.", "keyvouch evidence verify ./evidence")

_ALONE = ""  # the subject of a part that is verified by itself


@app.callback()
def _stay_a_group() -> None:
    """Typer would otherwise turn a group of one command into that command."""


@app.command()
def verify(
    directories: Annotated[
        list[Path],
        typer.Argument(metavar="DIR", help="A part's folder, a machine's, or several parts."),
    ],
    at: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="Such as 2026-11-15T09:30Z or 2026-11-15. Default: now"),
    ] = None,
    as_json: JsonFlag = False,
    simulator: SimulatorOption = None,
) -> None:
    """Check that the hardware's vendors signed this evidence.

    Genuine does not mean acceptable: that is for `keyvouch policy check`. Exits with 0 if
    genuine, 1 if not, and 2 if the input cannot be read.

    \b
    Example: keyvouch evidence verify cpu/ gpu0/ gpu1/ --at 2026-11-15 --json
    """
    from keyvouch_attest.evidence import NotGenuine, Trust
    from keyvouch_attest.evidence_dir import read_parts
    from keyvouch_attest.machine import verify_parts
    from keyvouch_attest.verifier import verify as verify_part

    trust = Trust(datetime.now(UTC) if at is None else _parse_time(at), _roots(simulator))
    cpu, devices = read_parts(directories)
    alone = len(devices) + (cpu is not None) == 1
    try:
        parts = (
            {_ALONE: verify_part(cpu or devices[0], trust)}
            if alone
            else verify_parts(cpu, devices, trust)
        )
    except NotGenuine as error:
        if not as_json:
            raise
        claims = {_ALONE: error.claims} if alone else error.claims
        print_json(_summary(error.reasons, claims, {}))
        raise typer.Exit(error.exit_code) from None
    if as_json:
        print_json(_summary((), {name: part.claims() for name, part in parts.items()}, parts))
    else:
        say(*_describe(parts))


def _parse_time(text: str) -> datetime:
    spelled = text.strip().upper().removesuffix("UTC").removesuffix("GMT")
    if spelled != text.strip().upper():
        spelled = f"{spelled.rstrip()}Z"
    try:
        return datetime.combine(date.fromisoformat(spelled.removesuffix("Z")), time(), UTC)
    except ValueError:
        pass
    try:
        moment = datetime.fromisoformat(spelled)
        if moment.tzinfo is None:
            raise InputError(f"--at {text!r} has no time zone: add Z for UTC, or such as +01:00")
        if not 1970 <= moment.year < 9999:
            raise ValueError
    except ValueError:
        raise InputError(
            f"--at {text!r} is not a time such as 2026-11-15T09:30:00Z or 2026-11-15"
        ) from None
    return moment.astimezone(UTC)


def _roots(flag: Path | None) -> frozenset[str]:
    from keyvouch.settings import simulator_path

    path = simulator_path(flag)
    if path is None:
        return frozenset()
    from keyvouch_attest.sim import SimulatedMachine

    return frozenset(SimulatedMachine.load(path).roots)


def _summary(
    reasons: tuple[Reason, ...], claims: dict[str, Any], parts: dict[str, "Verified"]
) -> dict[str, Any]:
    def listed(found: Iterator[Reason] | tuple[Reason, ...]) -> list[dict[str, str]]:
        return [{name: text for name, text in asdict(each).items() if text} for each in found]

    if _ALONE in claims:
        shown = claims[_ALONE]
    else:
        shown = {
            "cpu": claims.get("cpu"),
            "devices": [each for name, each in claims.items() if name != "cpu"],
            "simulated": any(each.get("simulated") for each in claims.values()),
        }
    return {
        "genuine": not reasons,
        "reasons": listed(reasons),
        "claims": shown,
        "warnings": listed(r.about(name) for name, part in parts.items() for r in _warnings(part)),
        "unchecked": listed(r.about(name) for name, part in parts.items() for r in _not_made(part)),
    }


def _describe(parts: dict[str, "Verified"]) -> Iterator[str]:
    warnings = [each.about(name) for name, part in parts.items() for each in _warnings(part)]
    not_made = [each.about(name) for name, part in parts.items() for each in _not_made(part)]
    for name, part in parts.items():
        claims = part.claims()
        width = max(map(len, claims))
        yield f"{name or 'claims'}:"
        for claim, value in claims.items():
            yield f"  {claim:{width}}  {value if isinstance(value, str) else json.dumps(value)}"
    yield ""
    yield from (f"not checked: {each}" for each in not_made)
    yield from (f"WARNING: {each}" for each in warnings)
    simulated = any(part.simulator_roots for part in parts.values())
    verdict = "genuine, but simulated: it protects nothing" if simulated else "genuine"
    counts = (("warnings", len(warnings)), ("checks not made", len(not_made)))
    caveats = ", ".join(f"{label}: {count}" for label, count in counts if count)
    yield f"{verdict}{f' ({caveats})' if caveats else ''}"
    yield "Only a policy says whether it is acceptable: see `keyvouch policy check`."


def _warnings(part: "Verified") -> Iterator[Reason]:
    """Signed facts that hardly any policy accepts."""
    from keyvouch_attest.nvidia import VerifiedNvidia
    from keyvouch_attest.snp import VerifiedSnp

    if isinstance(part, VerifiedNvidia):
        yield from part.rim_failures
    if isinstance(part, VerifiedSnp):
        if part.report.debug:
            yield Reason("snp.debug", "this is a debug guest: its host can read its memory")
        if part.report.migrate_ma:
            yield Reason("snp.migrate_ma", "a migration agent may export this guest's memory")
        if part.report.vmpl > 3:
            yield Reason("snp.vmpl", "the host asked for this report, not the guest")


def _not_made(part: "Verified") -> Iterator[Reason]:
    from keyvouch_attest.nvidia import VerifiedNvidia

    yield from part.unchecked
    if isinstance(part, VerifiedNvidia) and not part.fwid_checked:
        yield Reason("nvidia.fwid_absent", "the report has no firmware id to compare")
