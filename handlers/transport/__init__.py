"""How handlers reach their servers."""
