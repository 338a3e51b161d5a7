"""`tpuinput launch`: runs the trainer on a TPU VM, or as several processes on this machine."""
