"""From typed steps to a schedule: drivers, fusion, layouts, loops and memory."""
