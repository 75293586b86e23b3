"""Language models: Ouro, Huginn and Llama, with our own forward passes and none of a checkpoint's code."""

from haltwise.models.language.checkpoint import Checkpoint, read_checkpoint, save_ouro
from haltwise.models.language.hub import locate
from haltwise.models.language.network import Network
from haltwise.models.language.ouro import Ouro, OuroConfig
from haltwise.models.language.tokenizer import Tokenizer

__all__ = [
    "Checkpoint",
    "Network",
    "Ouro",
    "OuroConfig",
    "Tokenizer",
    "locate",
    "read_checkpoint",
    "save_ouro",
]
