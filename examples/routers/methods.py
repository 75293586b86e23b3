"""Registers every method in this folder, for the study of them all.

haltwise study examples/routers/study.toml --import examples/routers/methods.py
"""

import loopformer
import mixture_of_depths
import mixture_of_recursions

__all__ = ["loopformer", "mixture_of_depths", "mixture_of_recursions"]
