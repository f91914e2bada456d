"""What each target declares that it supports, read from its own registries. There is one module for each registry."""
