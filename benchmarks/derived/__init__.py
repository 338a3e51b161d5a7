"""The benchmark of derived features."""
