"""What the commands do, as functions of xarray objects."""
