"""What the flags and the config ask for, checked before a framework loads."""
