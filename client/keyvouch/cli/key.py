"""`keyvouch key`: an owner's keys."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer

from keyvouch.cli.common import (
    IdentityOption,
    JsonFlag,
    KeyName,
    ProfileOption,
    connect,
    group,
    print_json,
    print_table,
    say,
)

if TYPE_CHECKING:
    from keyvouch.member import KeyInfo

app = group("Create and list your keys.", "keyvouch key create acme/gpt2")


@app.command()
def create(
    name: KeyName,
    test: Annotated[
        bool | None,
        typer.Option(
            "--test/--production",
            help="For life. Only a test key can go to a simulator. Default: production, "
            "except in a sandbox.",
            show_default=False,
        ),
    ] = None,
    profile: ProfileOption = None,
    identity: IdentityOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Make a key and give it to the broker. No job gets it until it has a policy.

    \b
    Example: keyvouch key create acme/gpt2
    """
    with connect(profile, identity) as owner:
        key = owner.create_key(name, test=test)
    if as_json:
        print_json(_as_json(key))
    else:
        say(f"Created {_kind(key)} key {name}@1. Next: keyvouch policy set {name} FILE")


@app.command("list")
def list_keys(
    profile: ProfileOption = None, identity: IdentityOption = None, as_json: JsonFlag = False
) -> None:
    """List your keys.

    \b
    Example: keyvouch key list --json
    """
    with connect(profile, identity) as owner:
        keys = owner.list_keys()
    if as_json:
        print_json(list(map(_as_json, keys)))
        return
    rows = (
        (
            key.name,
            ",".join(map(str, key.versions)),
            _kind(key),
            f"version {key.policy_version}" if key.policy_version else "none",
            f"{key.created:%Y-%m-%d %H:%M}Z",
        )
        for key in keys
    )
    print_table(("KEY", "VERSIONS", "KIND", "POLICY", "CREATED"), rows)


def _kind(key: "KeyInfo") -> str:
    return "test" if key.test else "production"


def _as_json(key: "KeyInfo") -> dict[str, Any]:
    return asdict(key) | {"created": key.created.isoformat()}
