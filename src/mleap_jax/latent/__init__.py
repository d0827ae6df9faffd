"""Latent variables, integrated out of the loss by Laplace's approximation or by quadrature."""
