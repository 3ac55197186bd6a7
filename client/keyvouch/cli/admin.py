"""`keyvouch admin`: the operator's commands."""

from pathlib import Path
from typing import Annotated

import typer

from keyvouch.cli import collateral
from keyvouch.cli.common import (
    IdentityOption,
    JsonFlag,
    ProfileOption,
    connect,
    group,
    print_json,
    print_table,
    say,
)

app = group("The operator's commands.", "keyvouch admin owner acme acme.identity.pub")
app.add_typer(collateral.app, name="collateral")

_Name = Annotated[str, typer.Argument(metavar="NAME", help="Never reused.")]
_Public = Annotated[Path, typer.Argument(metavar="PUBLIC_IDENTITY", help="Their .pub file.")]


@app.command()
def owner(
    name: _Name, public: _Public, profile: ProfileOption = None, identity: IdentityOption = None
) -> None:
    """Admit an owner, who alone controls the keys named NAME/...

    \b
    Example: keyvouch admin owner acme acme.identity.pub
    """
    from keyvouch_attest.identity import PublicIdentity

    admitted = PublicIdentity.load(public)
    with connect(profile, identity) as operator:
        operator.admit_owner(name, admitted)
    say(f"Admitted owner {name}, {admitted.fingerprint}")


@app.command()
def auditor(
    name: _Name, public: _Public, profile: ProfileOption = None, identity: IdentityOption = None
) -> None:
    """Admit an auditor, who can read the whole log and change nothing.

    \b
    Example: keyvouch admin auditor outside auditor.identity.pub
    """
    from keyvouch_attest.identity import PublicIdentity

    admitted = PublicIdentity.load(public)
    with connect(profile, identity) as operator:
        operator.admit_auditor(name, admitted)
    say(f"Admitted auditor {name}, {admitted.fingerprint}")


@app.command()
def members(
    profile: ProfileOption = None, identity: IdentityOption = None, as_json: JsonFlag = False
) -> None:
    """List the owners and auditors.

    \b
    Example: keyvouch admin members
    """
    with connect(profile, identity) as operator:
        roles = operator.list_members()
    if as_json:
        print_json(roles)
    else:
        rows = ((role, *member) for role, each in roles.items() for member in each.items())
        print_table(("ROLE", "NAME", "FINGERPRINT"), rows)


@app.command()
def rotate_token_key(
    revoke: Annotated[
        bool, typer.Option("--revoke", help="Withdraw the old keys now, as after a leak.")
    ] = False,
    profile: ProfileOption = None,
    identity: IdentityOption = None,
) -> None:
    """Sign attestation tokens with a new key. The old one is served until its tokens expire.

    \b
    Example: keyvouch admin rotate-token-key
    """
    with connect(profile, identity) as operator:
        operator.rotate_token_key(revoke=revoke)
    say("Tokens are now signed with a new key")
