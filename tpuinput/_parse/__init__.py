"""The one parser: from Arrow columns to ids and numbers."""
