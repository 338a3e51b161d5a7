"""`TPUEmbedding` for tf-keras. Importing any of it loads tf-keras."""
