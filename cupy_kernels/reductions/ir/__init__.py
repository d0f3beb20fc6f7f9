"""The chain IR, its builder, its gradient and its text form."""
