"""The saved file: its format, and conversion to and from it."""
