"""What training and serving both know of a model, with no framework."""
