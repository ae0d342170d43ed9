"""Readers of labelled images. None unpickles, or holds a whole file in memory."""
