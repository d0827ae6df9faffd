"""Questions asked of a `Fit`."""
