"""The `keyvouch` command. Each command imports what it needs when it runs."""

from keyvouch.cli.common import group
from keyvouch_attest.terminal import run_command

app = group(
    "Release model and data keys only to attested confidential VMs, and prove it.", "keyvouch demo"
)


def main() -> None:
    run_command(app)
