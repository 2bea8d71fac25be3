"""Rule files, and what they propose for a layer."""
