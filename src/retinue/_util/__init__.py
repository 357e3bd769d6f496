"""What several packages need and the kernel does not."""
