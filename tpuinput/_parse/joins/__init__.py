"""Side tables, and the columns that they add to the rows."""
