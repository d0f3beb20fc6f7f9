"""The shipped ops. Each has a stem, with its launches in one file and its formula in another."""
