"""A real cluster of one node, inside sandbox.sh."""
