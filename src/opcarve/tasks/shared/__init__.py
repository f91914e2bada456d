"""What several tasks need to read a model and build its entries."""
