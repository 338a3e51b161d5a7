"""Configs, vocabulary files and limits files: plain data, which imports no parser."""
