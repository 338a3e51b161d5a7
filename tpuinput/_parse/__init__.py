"""The parser: from Arrow columns, in any layout, to ids and numbers.

A source may detect how a file is laid out, but a rule here looks only at one cell and the config.
The only other parser is `tf/_read`, in TensorFlow ops, for SavedModels and pods. `tests/meaning`
compares the two on random cells, through every entry point and format.
"""
