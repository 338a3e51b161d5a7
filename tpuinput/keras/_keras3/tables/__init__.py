"""The variables that hold the tables, on SparseCores or elsewhere."""
