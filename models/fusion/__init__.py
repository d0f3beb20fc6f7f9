"""`fuse`, `unfuse` and `explain`, and the fused module. The compiler is `bridge.fuser`."""
