"""What a model does on that data, and what a lossy step costs."""
