"""A broker, a simulated machine and an identity on one computer. It protects nothing."""
