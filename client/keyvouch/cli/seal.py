"""`keyvouch seal`, `unseal`, `reseal` and `inspect`."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from keyvouch.cli.common import (
    IdentityOption,
    JsonFlag,
    ProfileOption,
    print_json,
    progress_bar,
    say,
)
from keyvouch_attest import names
from keyvouch_attest.errors import Denied, InputError, Reason

if TYPE_CHECKING:
    from keyvouch.sealed import Info
    from keyvouch_attest.keys import Key, KeyId

SealedSource = Annotated[Path, typer.Argument(metavar="SRC", help="A sealed file or directory.")]
# Not a Path, which would drop the slash that marks a folder.
Destination = Annotated[str, typer.Argument(metavar="DST", help="The file or folder to make.")]
ForceFlag = Annotated[
    bool, typer.Option("--force", help="Replace DST, unless it is a folder with unrelated files.")
]


def seal(
    src: Annotated[Path, typer.Argument(metavar="SRC", help="A file or folder.")],
    dst: Destination,
    key: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="owner/key or owner/key@V. If repeated, all are needed."),
    ] = None,
    to: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="A public identity. If repeated, any one can unseal."),
    ] = None,
    force: ForceFlag = False,
    profile: ProfileOption = None,
    identity: IdentityOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Encrypt a file or folder under broker keys, or to recipients.

    \b
    Example: keyvouch seal gpt2 gpt2.sealed --key acme/gpt2
    """
    if bool(key) == bool(to):
        raise InputError("give --key NAME or --to FILE: one of the two, and not both")
    versions = _parse_key_names(key or [])

    from keyvouch import sealed
    from keyvouch_attest.identity import PublicIdentity

    recipients = [PublicIdentity.load(path) for path in to or []]
    keys = _keys_to_seal(versions, profile, identity) if versions else ()
    with progress_bar("Sealing") as progress:
        info = sealed.seal(
            src, dst, keys=keys, recipients=recipients, overwrite=force, progress=progress
        )
    _show(f"Sealed {dst}", info, as_json)


def unseal(
    src: SealedSource,
    dst: Destination,
    pinned: Annotated[
        str | None, typer.Option("--id", metavar="ID", help="Refuse anything with another id.")
    ] = None,
    force: ForceFlag = False,
    profile: ProfileOption = None,
    identity: IdentityOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Decrypt a sealed file or directory, as the owner of its keys or as a recipient.

    \b
    Example: keyvouch unseal gpt2.sealed gpt2
    """
    from keyvouch import sealed
    from keyvouch.settings import load_identity

    claimed = sealed.inspect(src)
    keys = _keys_to_unseal(claimed.keys, profile, identity)
    recipient = load_identity(identity) if claimed.recipients else None
    with progress_bar("Unsealing") as progress:
        info = sealed.unseal(
            src, dst, keys=keys, identity=recipient, id=pinned, overwrite=force, progress=progress
        )
    _show(f"Unsealed {dst}", info, as_json)


def reseal(
    src: SealedSource,
    dst: Annotated[str, typer.Argument(metavar="DST", help="What to make. It may be SRC.")],
    key: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME", help="As for seal. Default: SRC's keys, in their newest versions."
        ),
    ] = None,
    to: Annotated[list[Path] | None, typer.Option(metavar="FILE", help="As for seal.")] = None,
    pinned: Annotated[
        str | None, typer.Option("--id", metavar="ID", help="Refuse a SRC with another id.")
    ] = None,
    force: ForceFlag = False,
    profile: ProfileOption = None,
    identity: IdentityOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Encrypt a sealed file or directory afresh, with no plaintext on disk.

    If it is killed, run it again: a directory's finished files are kept.

    \b
    Example: keyvouch reseal gpt2.sealed gpt2.sealed
    """
    if key and to:
        raise InputError("give --key NAME or --to FILE, and not both")
    versions = _parse_key_names(key or [])

    from keyvouch import sealed
    from keyvouch.settings import load_identity
    from keyvouch_attest.identity import PublicIdentity

    def old_keys() -> Iterator["Key"]:
        # Not before it is needed: after a kill, SRC may first have to be put back.
        yield from _keys_to_unseal(sealed.inspect(src).keys, profile, identity)

    caller = load_identity(identity)  # it may ask for a passphrase, so before the bar
    with progress_bar("Resealing") as progress:
        info = sealed.reseal(
            src,
            dst,
            keys=old_keys(),
            identity=caller,
            new_keys=_keys_to_seal(versions, profile, identity) if versions else (),
            recipients=[PublicIdentity.load(path) for path in to or []],
            id=pinned,
            overwrite=force,
            progress=progress,
        )
    _show(f"Resealed {dst}", info, as_json)


def inspect(src: SealedSource, as_json: JsonFlag = False) -> None:
    """Show what a sealed file or directory says about itself. Needs no key, and proves nothing.

    \b
    Example: keyvouch inspect gpt2.sealed
    """
    from keyvouch import sealed

    info = sealed.inspect(src)
    _show(f"{src}: a sealed {info.kind}, format {info.version} (unauthenticated)", info, as_json)


def _parse_key_names(texts: Sequence[str]) -> dict[str, int | None]:
    versions: dict[str, int | None] = {}
    for text in texts:
        name, version = names.split_version(text)
        if versions.setdefault(name, version) != version:
            raise InputError(f"give only one version of {name}")
    return versions


# The broker logs each fetch, so these two are generators: they run once the paths are found good.
def _keys_to_seal(
    versions: dict[str, int | None], profile: Path | None, identity: Path | None
) -> Iterator["Key"]:
    from keyvouch.member import Member

    with Member.connect(profile, identity) as member:
        fetched = member.fetch_keys(list(versions))
    for name, version in versions.items():
        found = [
            key for key in fetched if key.id.name == name and version in (None, key.id.version)
        ]
        if not found:
            raise InputError(f"{name} has no usable version {version or ''}".rstrip())
        yield from found


def _keys_to_unseal(
    needed: Sequence["KeyId"], profile: Path | None, identity: Path | None
) -> Iterator["Key"]:
    from keyvouch.member import Member

    with Member.connect(profile, identity) as member:
        if foreign := [key for key in needed if key.broker != member.broker]:
            raise Denied(
                Reason("sealed.key", f"key {key} is on another broker", member.broker, key.broker)
                for key in foreign
            )
        fetched = member.fetch_keys([key.name for key in needed])
    yield from fetched


def _show(headline: str, info: "Info", as_json: bool) -> None:
    if as_json:
        fields = {name: value for name, value in vars(info).items() if name != "test_keys"}
        keys = [vars(key) | {"test": key in info.test_keys} for key in info.keys]
        print_json(fields | {"keys": keys})
        return
    rows = [("id", info.id), ("size", f"{info.size:,} bytes")]
    if info.kind == "directory":
        rows.append(("files", f"{info.files:,}"))
    for key in info.keys:
        test = " (test key)" if key in info.test_keys else ""
        rows.append(("key", f"{key}{test} on broker {key.broker}"))
    rows += [("recipient", fingerprint) for fingerprint in info.recipients]
    if info.recipients:
        rows.append(("origin", "unproven: anyone can seal to a recipient"))
    if info.simulated:
        rows.append(("simulated", "written by a job on a simulated machine"))
    say(headline, *(f"  {label:<10} {value}" for label, value in rows))
