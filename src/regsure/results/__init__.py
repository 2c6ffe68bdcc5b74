"""The result of each public call, and loading saved results."""
