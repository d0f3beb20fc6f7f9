"""The conv blocks' forward pass with ``cudnn.benchmark`` on for all sides."""

import functools

from . import blocks

OWN_WORKERS = True  # cuDNN keeps its choice of algorithms.
CASES = blocks.cases(benchmark=True)
summarize = functools.partial(blocks.usual_figures, target=1)
