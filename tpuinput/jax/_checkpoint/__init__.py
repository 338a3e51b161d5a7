"""Orbax checkpoints that say which id each vector belongs to."""
