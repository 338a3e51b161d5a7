"""`TPUEmbedding` for Keras 3. Importing any of it loads Keras."""
