"""Records as HTML pages that hold their own styles, scripts and data."""
