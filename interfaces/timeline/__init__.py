"""The timeline: `chart.py` gathers it, and the terminal, JSON and the page each show that."""
