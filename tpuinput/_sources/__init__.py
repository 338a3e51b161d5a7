"""One module for each format, and one for tables in memory. All give Arrow columns."""
