"""The interactive loop: edit a kernel, check it, time it, tune it and make it a torch op."""
