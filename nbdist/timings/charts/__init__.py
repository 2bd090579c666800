"""The kinds of chart that the pictures of timings are made of."""
