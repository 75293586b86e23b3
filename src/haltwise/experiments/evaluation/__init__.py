"""Everything but training, for pretrained language models: one evaluation, or a recipe's grid of them."""
