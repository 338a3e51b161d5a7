"""Which host gets which rows at which step, and the states that record it."""
