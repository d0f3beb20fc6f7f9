"""Normalizing flows. A module maps ``y, log_det = flow(z)``, and back with ``flow.inverse``."""
