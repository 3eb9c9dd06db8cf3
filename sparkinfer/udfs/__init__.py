"""The public factories."""
