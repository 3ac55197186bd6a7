"""`keyvouch identity`: the keys with which owners, operators and auditors sign."""

from pathlib import Path
from typing import Annotated

import typer

from keyvouch import settings
from keyvouch.cli.common import IdentityOption, JsonFlag, group, print_json, say

app = group("Make and show identities.", "keyvouch identity new acme.identity")

_File = Annotated[Path | None, typer.Argument(metavar="[FILE]", help="Default: --identity")]


@app.command()
def new(file: _File = None, identity: IdentityOption = None, as_json: JsonFlag = False) -> None:
    """Write a private identity to FILE, and its public half to FILE.pub.

    \b
    Example: keyvouch identity new acme.identity
    """
    from keyvouch_attest.identity import Identity

    path, made = settings.identity_path(file or identity), Identity.generate()
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    public_path = made.save(path)
    if as_json:
        print_json({"fingerprint": made.public.fingerprint, "public": str(public_path)})
    else:
        say(
            f"Made identity {made.public.fingerprint}",
            f"Keep {path} secret and backed up. Give {public_path} to the broker's operator.",
        )


@app.command()
def show(
    file: _File = None,
    public: Annotated[bool, typer.Option("--public", help="Print the public file.")] = False,
    identity: IdentityOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Print the fingerprint of a private or public identity, to compare over another channel.

    \b
    Example: keyvouch identity show acme.identity.pub
    """
    from keyvouch_attest.identity import load_either

    shown = load_either(settings.identity_path(file or identity))
    if as_json:
        print_json({"fingerprint": shown.fingerprint, "public_identity": shown.to_text()})
    else:
        say(*(shown.to_text().splitlines() if public else [shown.fingerprint]))
