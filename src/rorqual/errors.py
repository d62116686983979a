"""The errors that a user can cause. Each message names the cause and, where there is one, the remedy."""


class RorqualError(Exception):
    """Base of every error that is the user's to fix. The command line prints it and exits with status 2."""


class ModelError(RorqualError, ValueError):
    """A checkpoint, config or tokenizer can't be used."""


class RequestError(RorqualError, ValueError):
    """A prompt, image or option can't be used. Other requests are not affected."""


class ContextLengthError(RequestError):
    """A prompt does not fit in the context."""


class CapacityError(RorqualError):
    """The model or its cache does not fit in this machine's memory."""


class DataError(RorqualError, ValueError):
    """A file of training or evaluation data can't be used."""


class TrainingError(RorqualError):
    """A recipe or a run's directory can't be used, or a run can't go on."""


class CacheError(RorqualError):
    """A cache directory or an exported conversation can't be used."""
