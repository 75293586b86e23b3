"""Running language models: scoring questions, recording text and generating."""

from haltwise.runtime.language.model import LanguageModel, load

__all__ = ["LanguageModel", "load"]
