"""The simulated driver, kubelet and API server, the rig that joins them, and the demo and the soak."""
