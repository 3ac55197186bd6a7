"""Alembic's scripts, which the broker runs on start-up."""
