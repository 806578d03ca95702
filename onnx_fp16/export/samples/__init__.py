"""Samples for a folder's graphs: built in or read from the user's files, then fitted to each graph."""
