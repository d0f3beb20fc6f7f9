"""Fusion of what surrounds a conv: capture with torch.fx, planning, and the run of chains."""
