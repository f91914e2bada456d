"""Small models that the tests share."""
