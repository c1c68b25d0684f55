"""Where agents may go: bounds, obstacles and map files."""
