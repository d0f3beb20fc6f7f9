"""The conv blocks' forward pass with ``cudnn.benchmark`` on for all sides."""

from . import blocks

CASES = blocks.cases(benchmark=True)
summarize = blocks.leads
