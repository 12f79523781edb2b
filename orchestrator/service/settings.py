"""Settings of one installation. Each is a TRAINONCE_* variable."""

import os
import socket
import sys
from pathlib import Path
from typing import Annotated

from platformdirs import user_data_path
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, SecretStr, ValidationError

from orchestrator.errors import BadInputError
from orchestrator.model.fields import Duration, Positive
from orchestrator.model.records import Site
from trainonce.storage import PASSING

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


class InstallationSettings(BaseModel):
    model_config = ConfigDict(validate_default=True)

    home: Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())] = Field(
        default_factory=lambda: user_data_path("trainonce"),
        description="The folder with the SQLite database, `clusters.yaml`, the owner's token and the local queue. By "
        "default it is `~/.local/share/trainonce`.",
    )
    database_url: SecretStr | None = Field(
        default=None,
        description="`postgresql://user:password@host/name` or `sqlite:////path/file.db`. By default it is SQLite in "
        "the home.",
    )
    url: Annotated[str, AfterValidator(_http)] | None = Field(
        default=None, description="The service that commands talk to. Without it they work straight on the database."
    )
    token: SecretStr | None = Field(
        default=None,
        description="The owner's token for `serve`, and any token for a command that talks to a service. By default it "
        "is the file `token` in the home, which is sent only to a service on loopback.",
    )
    cluster: str | None = Field(
        default=None,
        description="Look and act on this cluster alone, as `trainonce --cluster NAME` does. `local` is this machine. "
        "By default it is this machine and every cluster with `ssh`.",
    )
    host: str = Field(default="127.0.0.1", description="The address that `serve` listens on.")
    port: Annotated[int, Field(ge=0, le=65535)] = Field(default=8642, description="The port that `serve` listens on.")
    allowed_hosts: str = Field(
        default="",
        description="Further host names by which the service may be reached, with spaces or commas between them.",
    )
    alerts: Annotated[SecretStr, AfterValidator(_urls)] = Field(
        default=SecretStr(""), description="The URLs that get alerts, with spaces between them."
    )
    lease_ttl: Annotated[Duration, Field(ge=1)] = Field(
        default=60.0,
        validate_default=False,
        description="How long a job waits for the ranks of one that died without a word, and the unit of other waits. "
        "It is fixed for an arm at `submit`.",
    )
    poll_interval: Duration | None = Field(
        default=None,
        description="How often Slurm is asked about the jobs. By default it is 60s, or the lease's TTL if that is "
        "less.",
    )
    local_cpus: Positive | None = Field(
        default=None, description="How many CPUs the local scheduler hands out, by default all."
    )

    @classmethod
    def load(cls) -> "InstallationSettings":
        given = {name.upper(): value for name, value in os.environ.items()}
        try:
            return cls.model_validate({n: v for n in cls.model_fields if (v := given.get(f"TRAINONCE_{n.upper()}"))})
        except ValidationError as error:
            causes = [
                f"TRAINONCE_{str(detail['loc'][0]).upper()}: {detail['msg'].removeprefix('Value error, ')}."
                for detail in error.errors()
            ]
            raise BadInputError("\n".join(causes)) from None

    @property
    def token_file(self) -> Path:
        return self.home / "token"

    @property
    def seconds_between_polls(self) -> float:
        return min(60.0, self.lease_ttl) if self.poll_interval is None else self.poll_interval

    def make_home(self) -> Path:
        try:
            self.home.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            if error.errno in PASSING:
                raise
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
            home=str(self.home),
            environment={name: os.environ[name] for name in _PINNED if name in os.environ},
        )
