"""Table 1 and Figure 3: an ODE-Net against a ResNet."""
