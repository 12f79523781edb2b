"""Settings of one installation. Each is a TRAINONCE_* variable."""

import os
import socket
import sys
from pathlib import Path
from typing import Annotated

from platformdirs import user_data_path
from pydantic import AfterValidator, Field, SecretStr, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict

from orchestrator.errors import BadInputError
from orchestrator.model.fields import Duration, Positive
from orchestrator.model.records import Site

# These decide which programs, libraries and cluster a job gets, so they are fixed when an arm is submitted.
_PINNED = ("PATH", "LD_LIBRARY_PATH", "PYTHONPATH", "VIRTUAL_ENV", "CONDA_PREFIX", "SLURM_CONF")


def _http(url: str) -> str:
    if not url.startswith(("http://", "https://")):
        raise ValueError(f"{url!r} must start with http:// or https://")
    return url


def _urls(urls: SecretStr) -> SecretStr:
    if not all("://" in url for url in urls.get_secret_value().split()):
        raise ValueError("must be URLs with spaces between them, such as https://example.org/hook")
    return urls


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="TRAINONCE_", env_ignore_empty=True)

    home: Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())] = Field(
        default_factory=lambda: user_data_path("trainonce")
    )
    database_url: SecretStr | None = None
    url: Annotated[str, AfterValidator(_http)] | None = None
    token: SecretStr | None = None
    host: str = "127.0.0.1"
    port: Annotated[int, Field(ge=0, le=65535)] = 8642
    allowed_hosts: str = ""  # names by which the service may be reached, beside this host's own
    alerts: Annotated[SecretStr, AfterValidator(_urls)] = SecretStr("")
    lease_ttl: Annotated[Duration, Field(ge=1)] = Field(default=60.0, validate_default=False)
    poll_interval: Duration | None = None
    local_cpus: Positive | None = None

    @classmethod
    def load(cls) -> "Settings":
        try:
            return cls()
        except ValidationError as error:
            causes = [
                f"TRAINONCE_{str(detail['loc'][0]).upper()}: {detail['msg'].removeprefix('Value error, ')}."
                for detail in error.errors()
            ]
            raise BadInputError("\n".join(causes)) from None

    @property
    def token_file(self) -> Path:
        return self.home / "token"

    def make_home(self) -> Path:
        try:
            self.home.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise BadInputError(
                f"TRAINONCE_HOME: {self.home} cannot be made a folder: {error.strerror}. Set it to one of yours."
            ) from None
        return self.home

    def database(self) -> str:
        return (
            self.database_url.get_secret_value() if self.database_url else f"sqlite:///{self.make_home()}/trainonce.db"
        )

    def site(self) -> Site:
        host = socket.gethostname()
        return Site(
            python=sys.executable,
            lease_ttl=self.lease_ttl,
            host=host,
            uid=os.getuid(),
            spool=str(self.home / "local" / host),
            local_cpus=self.local_cpus,
            environment={name: os.environ[name] for name in _PINNED if name in os.environ},
        )
