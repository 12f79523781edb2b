"""What differs between two arms."""

from pydantic import BaseModel


class ArmDifferences(BaseModel):
    left: str
    right: str
