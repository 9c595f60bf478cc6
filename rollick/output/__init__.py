"""What a command prints: progress, and why a run ended."""
