"""Chains of pointwise ops, pools and reductions: their IR, scheduler, generator and skeletons."""
