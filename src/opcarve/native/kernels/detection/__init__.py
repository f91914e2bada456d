"""Object detection. `boxes` holds the drivers for non-maximum suppression and RoIAlign."""
