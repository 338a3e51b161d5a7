"""What limits `feed` on a host with many CPUs, or a job with many features."""
