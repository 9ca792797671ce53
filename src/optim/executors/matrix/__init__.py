"""The matrix pipeline: momentum on the shards, a transform at each owner, and the update."""
