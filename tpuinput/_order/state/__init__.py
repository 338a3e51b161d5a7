"""States: which rows of an epoch remain, as a JSON value."""
