"""Asking for attestation tokens, and checking them."""
