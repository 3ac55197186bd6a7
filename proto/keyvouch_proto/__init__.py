"""Keyvouch's wire and storage messages. The Python files in `v1` come from `make stubs`."""
