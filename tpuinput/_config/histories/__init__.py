"""`[histories]`: its sections, and the plainer configs that a log is parsed with."""
