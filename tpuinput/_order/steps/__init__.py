"""Which rows a step has, and how they are put together."""
