"""Pretrained text encoders: haltwise's own pass for BERT's relatives, and a wrapper for the others."""
