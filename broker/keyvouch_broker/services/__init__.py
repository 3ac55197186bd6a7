"""What each RPC does, apart from gRPC."""
