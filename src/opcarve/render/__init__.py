"""Records as text: terminal, JSON and other formats."""
