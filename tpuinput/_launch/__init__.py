"""`tpuinput launch`: runs the trainer on a TPU VM, on GKE, or as processes on this machine."""
