"""The transparency log's maths and formats: RFC 6962 trees, C2SP checkpoints and tiles."""
