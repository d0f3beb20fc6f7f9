"""How each conv of a plan is posed to cuDNN."""
