"""The latent ODE for irregular time series."""
