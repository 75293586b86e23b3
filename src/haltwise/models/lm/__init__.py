"""Language models: Ouro, Huginn, Dory and Llama, with our own forward passes."""
