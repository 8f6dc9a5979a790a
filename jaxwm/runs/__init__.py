"""What a run is and how it is stored: its config, folder, checkpoints and weights."""
