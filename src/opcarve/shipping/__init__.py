"""A verified build as something to install: a wheel, or an npm package. Nothing here imports torch."""
