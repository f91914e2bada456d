"""Results as frozen dataclasses, one file a subject. Their field names are the JSON field names."""
