"""Who may use the service: named tokens, and the browsers that have signed in with one. Only hashes are stored."""

import hashlib
import hmac
import re
import secrets
from dataclasses import dataclass
from typing import Literal

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from orchestrator.clock import Clock
from orchestrator.errors import BadInputError, ConflictError, NotFoundError, suggest
from orchestrator.schemas.views import NewToken, TokenView
from orchestrator.store.database import Database
from orchestrator.store.tables import SignInRow, TokenRow

OWNER = "owner"  # the name of the service's own token
Kind = Literal["link", "cookie"]
LIFETIME: dict[Kind, int] = {"link": 3600, "cookie": 30 * 86400}
_NAME = re.compile(r"\w[\w.@-]{0,63}")
_RESERVED = (OWNER, "trainonce", "scheduler")  # as events name those


@dataclass(frozen=True)
class Caller:
    name: str
    may_write: bool
    token_digest: str


def digest(secret: str) -> str:
    """The secrets are 256 random bits, so a slow hash would add nothing."""
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


class Tokens:
    def __init__(self, database: Database, clock: Clock) -> None:
        self._database = database
        self._clock = clock

    def create(self, name: str, by: str, *, write: bool) -> NewToken:
        if not _NAME.fullmatch(name) or name in _RESERVED:
            raise BadInputError(
                f"A token's name has up to 64 letters, digits and . _ - @, and is none of {', '.join(_RESERVED)}."
            )
        secret = f"to_{secrets.token_urlsafe(32)}"
        with self._database.write() as session:
            if session.get(TokenRow, name):
                raise ConflictError(f"There is, or was, a token named {name}, and events may name it. Choose another.")
            row = TokenRow(
                name=name,
                digest=digest(secret),
                scope="write" if write else "read",
                created_at=self._clock.now(),
                created_by=by,
            )
            session.add(row)
        return NewToken(**dict(_view(row)), token=secret)

    def all(self) -> list[TokenView]:
        with self._database.read() as session:
            return [*map(_view, session.scalars(select(TokenRow).order_by(TokenRow.created_at)))]

    def revoke(self, name: str, by: str) -> TokenView:
        with self._database.write() as session:
            row = session.get(TokenRow, name) if _NAME.fullmatch(name) else None
            if row is None:
                names = session.scalars(select(TokenRow.name)).all()
                raise NotFoundError(
                    f"There is no token {name!r}. {suggest(name, names, 'tokens') if names else ''}".rstrip()
                )
            if row.revoked_at is None:
                row.revoked_at, row.revoked_by = self._clock.now(), by
        return _view(row)

    def identify(self, secret: str, owner: Caller) -> Caller | None:
        if hmac.compare_digest(digest(secret), owner.token_digest):
            return owner  # with no need of the database, so that its failures are reported as such
        with self._database.read() as session:
            return _named(session, digest(secret))

    def issue(self, kind: Kind, caller: Caller) -> str:
        secret, now = secrets.token_urlsafe(32), self._clock.now()
        with self._database.write() as session:
            session.execute(delete(SignInRow).where(SignInRow.expires_at < now))
            session.add(
                SignInRow(
                    digest=digest(secret), kind=kind, token_digest=caller.token_digest, expires_at=now + LIFETIME[kind]
                )
            )
        return secret

    def redeem(self, kind: Kind, secret: str, owner: Caller) -> Caller | None:
        with self._database.read() as session:
            row = session.get(SignInRow, digest(secret))
            if row is None or row.kind != kind or row.expires_at < self._clock.now():
                return None
            return owner if row.token_digest == owner.token_digest else _named(session, row.token_digest)

    def withdraw(self, cookie: str) -> None:
        """Its token's links go too: the browser's history has them, and they would sign the next person in."""
        with self._database.write() as session:
            if row := session.get(SignInRow, digest(cookie)):
                links = (SignInRow.kind == "link") & (SignInRow.token_digest == row.token_digest)
                session.execute(delete(SignInRow).where((SignInRow.digest == row.digest) | links))

    def revoked(self, secret: str) -> TokenView | None:
        """The token that this is, or that this cookie came from, if it has been revoked."""
        with self._database.read() as session:
            cookie = session.get(SignInRow, digest(secret))
            wanted = cookie.token_digest if cookie else digest(secret)
            row = session.scalar(select(TokenRow).where(TokenRow.digest == wanted, TokenRow.revoked_at.is_not(None)))
            return _view(row) if row else None


def _named(session: Session, token_digest: str) -> Caller | None:
    row = session.scalar(select(TokenRow).where(TokenRow.digest == token_digest, TokenRow.revoked_at.is_(None)))
    return Caller(row.name, row.scope == "write", row.digest) if row else None


def _view(row: TokenRow) -> TokenView:
    return TokenView.model_validate(row, from_attributes=True)
