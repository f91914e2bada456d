"""This package writes a result as one HTML file that holds its own styles, scripts and data.

`page` fills the Jinja templates in `templates/`. `matrix`, `treemap` and `roofline` prepare the data of the three
figures, and each has a script of the same name there.
"""
