"""The loss as a sum of terms, on a flat vector that is free of constraints."""
