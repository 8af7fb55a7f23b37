"""The coordinates of an output, and writing a reconstruction to them."""
