"""Stand-ins, demo, real-cluster harness and benchmark. None of it is part of the daemon."""
