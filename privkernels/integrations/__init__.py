"""Other libraries' interfaces, over the one mechanism."""
