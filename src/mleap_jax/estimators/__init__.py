"""Ready-made models with scikit-learn's interface."""
