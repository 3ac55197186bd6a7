"""Evidence from a real guest's hardware."""
