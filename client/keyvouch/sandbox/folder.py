"""What a sandbox keeps in its folder."""

from pathlib import Path

from keyvouch import locks


class Folder:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.broker = directory / "broker"
        self.broker_log = directory / "broker.log"
        self.machine = directory / "machine"
        self.spoiled_machines = directory / "spoiled"
        self.gpu_settings = directory / "gpus.toml"
        self.identity = directory / "dev.identity"
        self.profile = directory / "profile.toml"
        self.state = directory / "state"
        self.control = directory / "sandbox.lock"  # held to start or stop; marks the folder as ours
        self.users = directory / "users.lock"  # shared by all who are using the broker
        self.running = directory / "running.lock"  # held for as long as the broker lives
        self.keep = directory / "keep-running"
        self.outage = directory / "outage"  # while it exists, the broker is kept down
        self.serving = directory / "serving"  # exists while the broker answers

    def is_wanted(self) -> bool:
        """Ask with `control` held."""
        return self.keep.exists() or locks.is_locked(self.users)
