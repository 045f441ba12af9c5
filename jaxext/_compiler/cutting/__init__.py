"""Cut a kernel that has no grid into independent programs, along its axes."""
