"""Keyvouch."""
