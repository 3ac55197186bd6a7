"""The Keyvouch broker: gRPC services over a key store and an audit log."""
