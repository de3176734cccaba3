"""What a finished run gives back."""
