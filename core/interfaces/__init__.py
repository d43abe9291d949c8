"""What a plugin implements, and the values that it exchanges."""
