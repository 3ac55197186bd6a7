"""Fetching collateral from the vendors' services, in the background."""
