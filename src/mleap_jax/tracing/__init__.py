"""What a user's function is, as its jaxpr shows."""
