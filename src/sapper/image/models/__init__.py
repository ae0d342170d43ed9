"""The kinds of image model that users bring, and their weights."""
