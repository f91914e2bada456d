"""How `check` questions the real tools: the whole model first, then each distinct call, then the fixes."""
