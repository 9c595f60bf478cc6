"""The learner's device: its choice, uploads to it, and CUDA graphs."""
