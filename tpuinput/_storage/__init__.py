"""Paths and URIs, listing, and reading and writing files, for local disks and buckets alike."""
