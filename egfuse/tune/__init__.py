"""`egfuse tune`: finds the best plan of each fusion by measuring. Start reading at `search.py`."""
