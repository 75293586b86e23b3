"""Language models: Ouro, Huginn and Llama, with our own forward passes and none of a checkpoint's code."""
