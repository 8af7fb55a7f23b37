"""The simulated data sets of the paper."""
