"""Errors. A message names the thing, the cause and the next step."""


class TrainonceError(Exception):
    """The root of every error that trainonce raises on purpose."""


class ContractError(TrainonceError):
    """Something changed that may not change within an attempt."""


class DamagedRecordError(TrainonceError):
    """A file that should hold a record does not."""


class NewerFormatError(TrainonceError):
    """A record was written by a later release."""


class SupersededError(TrainonceError):
    """Another allocation has claimed the lease."""


class NoHardLinksError(TrainonceError):
    """Records are created by a link, which is the one way that is exclusive on every network file system."""
