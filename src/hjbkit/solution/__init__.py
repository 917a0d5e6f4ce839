"""What a solver hands back."""
