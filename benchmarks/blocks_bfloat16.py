"""The conv blocks' forward pass with parameters and inputs in bfloat16."""

import torch

from . import blocks

CASES = blocks.cases(dtype=torch.bfloat16)
summarize = blocks.leads
