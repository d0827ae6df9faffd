"""Draws from exp(−loss), on the user's scale."""
