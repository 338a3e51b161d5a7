"""`tpuinput train`. Only `tf` and `jax` load a framework, so the launcher shares the rest."""
