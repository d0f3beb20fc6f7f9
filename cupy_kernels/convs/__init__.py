"""Poses a conv as a plain one of a shape that cuDNN is faster at."""
