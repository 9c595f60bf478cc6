"""Unity builds and the Editor, through the protocol of ML-Agents."""
