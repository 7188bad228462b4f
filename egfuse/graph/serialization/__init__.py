"""The JSON format of fusion files, which docs/files.md describes."""
