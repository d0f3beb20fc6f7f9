"""`fuse_flow`, and an adapter for each library of flows. Importing it imports none of those."""
