"""The lossy steps, and the calibration that they share."""
