"""Opening the database and bringing its schema up to date."""

import sqlite3
from pathlib import Path

import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory

from keyvouch_attest.errors import InputError


def open_database(path: Path) -> sa.Engine:
    if not path.is_file():
        raise InputError(f"the database {path} is missing")
    # Errors must not quote their parameters, among which are wrapped keys.
    engine = sa.create_engine(
        sa.URL.create("sqlite", database=str(path)), hide_parameters=True, max_overflow=-1
    )
    sa.event.listen(engine, "connect", _configure)
    try:
        _migrate(engine, path)
    except sa.exc.DatabaseError as error:
        engine.dispose()
        raise InputError(f"cannot open the database {path}: {error.orig}") from None
    return engine


def _configure(connection: sqlite3.Connection, _: object) -> None:
    connection.execute("PRAGMA journal_mode = WAL")
    # Under WAL, only FULL syncs at each commit, and a key may leave only after that.
    connection.execute("PRAGMA synchronous = FULL")


def _migrate(engine: sa.Engine, path: Path) -> None:
    config = Config()
    config.set_main_option("script_location", "keyvouch_broker:migrations")
    scripts = ScriptDirectory.from_config(config)
    with engine.begin() as connection:
        found = MigrationContext.configure(connection).get_current_revision()
        if found == scripts.get_current_head():
            return
        if found and found not in {script.revision for script in scripts.walk_revisions()}:
            raise InputError(f"the database {path} has schema {found}, from a newer Keyvouch")
        # Python's sqlite3 opens no transaction for DDL by itself.
        connection.exec_driver_sql("BEGIN IMMEDIATE")
        config.attributes["connection"] = connection
        command.upgrade(config, "head")
