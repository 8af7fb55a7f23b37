"""A trained model, and the cores that it infers from sensors."""
