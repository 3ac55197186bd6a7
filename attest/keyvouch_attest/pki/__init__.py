"""Certificates, revocation and caching, as every vendor's verifier needs them."""
