"""What `precision` may be. The command line checks it before torch is imported."""

PRECISIONS = ("int8", "bfloat16", "float16", "auto")
