"""Each module here reads what a target declares that it supports, from that target's own registries."""
