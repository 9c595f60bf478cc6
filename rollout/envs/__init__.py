"""The adapters between environments and workers."""
