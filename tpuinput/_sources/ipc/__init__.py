"""Reads some rows of an Arrow record batch, which Arrow itself can only read whole or map."""
