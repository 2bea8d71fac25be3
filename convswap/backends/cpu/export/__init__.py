"""Programs as an object file that needs neither Python nor torch, with its header and binding."""
