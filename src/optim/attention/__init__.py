"""QK-clip: scales the queries and keys of attention heads whose logits exceed a threshold."""
