"""A detector's outputs as objects: their layouts, suppressing and matching boxes, and drawing them."""
