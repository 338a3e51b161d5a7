"""A short cut for blocks whose columns are all stored numbers."""
