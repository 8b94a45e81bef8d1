"""Reads a prompt in a designer's own words: what it asks for, what it rules out, and what cannot be done."""

from peerloom.node.models.generators.prompts.lexicon import Lexicon
from peerloom.node.models.generators.prompts.reader import PROMPT_LENGTH_MAX, PROMPT_PHRASES_MAX, PromptReader
from peerloom.node.models.generators.prompts.wishes import Reading

__all__ = ["PROMPT_LENGTH_MAX", "PROMPT_PHRASES_MAX", "Lexicon", "PromptReader", "Reading"]
