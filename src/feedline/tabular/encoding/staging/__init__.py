"""Staging reads a source's columns once, and holds them in pieces for the later passes."""
