"""`tpuinput launch --jobset`: a JobSet that trains on a TPU slice of a GKE cluster."""
