"""Mixed models: a population's curve, doses and inputs, and a Gaussian process for each subject."""
