"""What the tools check of joins, times and histories."""
