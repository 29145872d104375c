"""The experiments of Chen, Rubanova, Bettencourt and Duvenaud (2018), one package each."""
