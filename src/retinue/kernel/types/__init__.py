"""The values that pass through the kernel. They import nothing from the rest of it."""
