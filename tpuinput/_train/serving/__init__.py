"""What follows training: --predict and --export."""
