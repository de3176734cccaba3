"""What a run is made of, where its parameters are stored, and what they cost."""
