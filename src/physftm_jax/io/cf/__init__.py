"""The metadata conventions of datasets: names, coordinates, times and values."""
