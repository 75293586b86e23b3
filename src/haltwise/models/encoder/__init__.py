"""Pretrained text encoders: ALBERT, BERT, RoBERTa and DistilBERT."""
