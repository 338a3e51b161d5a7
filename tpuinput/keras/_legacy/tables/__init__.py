"""Where the tf-keras layer keeps its tables, and how they are saved and loaded."""
