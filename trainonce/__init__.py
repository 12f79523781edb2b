"""What a training process imports, and the formats on disk.

This package needs only the standard library of Python 3.10, because every job puts a copy of it on
the path of the user's own environment.
"""

from trainonce.errors import ContractError, TrainonceError
from trainonce.run import Run, attach

__version__ = "0.1.0"
__all__ = ["ContractError", "Run", "TrainonceError", "__version__", "attach"]
