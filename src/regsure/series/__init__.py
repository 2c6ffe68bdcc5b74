"""Motion correction of a time series whose contrast can change between frames."""
