"""Run Jupyter cells on live PyTorch ranks, one per GPU."""
