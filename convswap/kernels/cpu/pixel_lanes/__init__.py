"""The kernel behind `ellr` and `shift` with pixels in the vector lanes."""
