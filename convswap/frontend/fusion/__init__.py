"""Finds regions in a graph, and rewrites the graph around them."""
