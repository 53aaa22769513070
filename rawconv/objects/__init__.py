"""Bytes to images to signatures. Needs no driver."""
