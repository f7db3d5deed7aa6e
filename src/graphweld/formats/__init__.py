"""Readers: a folder for each format. No dialect's operations survive reading."""
