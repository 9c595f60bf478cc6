"""The layers that policies and critics are built from."""
