"""Side tables that a SavedModel carries, and the columns that they add to a request."""
