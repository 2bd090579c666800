"""Watches the ranks during a cell, and judges whether they are hung."""
