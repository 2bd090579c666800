"""What is known of the ranks' values, and how it is shown. No torch."""
