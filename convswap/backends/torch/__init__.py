"""Convolutions made of torch operations and vendor libraries."""
