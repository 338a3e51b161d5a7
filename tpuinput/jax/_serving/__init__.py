"""`load_model`: an export of the trainer, which scores raw columns."""
