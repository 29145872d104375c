"""Table 2: the latent ODE against RNNs."""
