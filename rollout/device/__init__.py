"""Acting on a GPU, and gathering there from a simulator whose tensors are on it."""
