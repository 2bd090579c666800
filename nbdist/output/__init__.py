"""What ranks print and display: decoded, bounded and folded. Pure."""
