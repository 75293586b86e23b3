"""The idea of haltwise: the model protocols, the losses, the readouts, the record and the policy."""
