"""`--task weigh`, a toy: a text's weight is the length of the sum of its tokens' input embeddings."""
