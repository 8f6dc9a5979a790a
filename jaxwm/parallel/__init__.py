"""Several devices, hosts and seeds."""
