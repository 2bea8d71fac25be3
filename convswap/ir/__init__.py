"""Plain descriptions: value types, regions, conv specs, plans and ELLR."""
