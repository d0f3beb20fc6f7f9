"""The one differentiable launch: its route, autograd, custom op, replay and CUDA graph."""
