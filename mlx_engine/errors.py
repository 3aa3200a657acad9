"""Everything that the engine raises on purpose."""


class EngineError(Exception):
    """The base of all the engine's errors. The message says what was wrong and what to do."""


class ModelLoadError(EngineError):
    """A model or tokenizer cannot be found, read or run on this machine."""


class VocabularyMismatchError(ModelLoadError):
    """The tokenizer does not belong to the weights."""


class InvalidRequestError(EngineError):
    """A prompt or an option was refused before any work was done."""


class UnmappedTokenError(InvalidRequestError):
    """An id has no token, or a token has no id."""


class LossyEncodingError(InvalidRequestError):
    """The vocabulary cannot represent a character of the text."""


class ContextLengthError(InvalidRequestError):
    """The prompt leaves no room for a reply in the context."""


class MemoryBudgetError(EngineError):
    """The work can never fit in the KV budget."""


class GrammarError(EngineError):
    """A constraint is malformed, cannot be enforced exactly, or was not met."""


def one_line(error: BaseException, limit: int = 300) -> str:
    """A dependency's error as a clause for one of our messages."""
    text = " ".join(str(error).split()) or type(error).__name__
    return text if len(text) <= limit else text[:limit] + "..."
