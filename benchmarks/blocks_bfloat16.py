"""The conv blocks' forward pass with parameters and inputs in bfloat16."""

import functools

import torch

from . import blocks

CASES = blocks.cases(dtype=torch.bfloat16)
summarize = functools.partial(blocks.usual_figures, target=1.9, worst=0.97)
