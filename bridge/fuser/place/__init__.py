"""Decides which values are stored, in which layout, and by which chain."""
