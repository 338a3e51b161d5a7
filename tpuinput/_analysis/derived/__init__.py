"""What the tools check of joins and times."""
