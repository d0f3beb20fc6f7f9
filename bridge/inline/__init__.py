"""Runs sources that were written for `torch.utils.cpp_extension.load_inline`."""
