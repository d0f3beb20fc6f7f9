"""The compiler behind `models.fuse`: capture, lowering, placement, convs, and running the plan."""
