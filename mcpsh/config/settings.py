"""Declares every setting once, with its default and its help.

A field `max_output` is the flag --max-output, the variable MCPSH_MAX_OUTPUT, the key max-output of a .toml file
and the keyword max_output of the Python API.
"""

import enum
from pathlib import Path
from typing import Annotated, NamedTuple

from mcpsh.base import log
from mcpsh.config import kinds
from mcpsh.config.kinds import Kind, list_of, one_of

STDERR_MODES = ("hide", "tail", "merge")  # strictest first
JOB_SECONDS = 3600.0  # the default timeout of a @background tool
# Each secret, and the setting that names its file. A secret is never a flag: every user can read a command line.
SECRETS = {"token": "token_file", "state_key": "state_key_file"}
# The settings that rule out serving over stdio.
NEED_HTTP = ("http", "callers", "oauth_issuer", "metrics")


class Limits(NamedTuple):
    """The limits that apply to a call, with their defaults."""

    timeout: float = 60.0
    max_output: int = 2**20
    concurrency: int = 32
    stderr: str = "tail"


class StatedLimits(NamedTuple):
    """The limits set in one place: a function's tags, a script's header or the settings. None means unset."""

    timeout: float | None = None
    max_output: int | None = None
    concurrency: int | None = None
    stderr: str | None = None

    def over(self, defaults: Limits) -> Limits:
        """Return these limits, taking the unset ones from `defaults`."""
        return Limits._make(stated or default for stated, default in zip(self, defaults, strict=True))


class Topic(enum.Enum):
    """The headings of --help, in the order that a newcomer needs them."""

    TOOLS = "Tools"
    LIMITS = "Limits"
    LOG = "Logs"
    ANSWERS = "What clients get"
    JOBS = "Background jobs"
    HTTP = "HTTP"
    CALLERS = "Named callers, over HTTP"


class Option(NamedTuple):
    """A setting's type, and its place and text in --help."""

    topic: Topic
    kind: Kind
    help: str
    only_for_serving: bool = False


def _serving(topic: Topic, kind: Kind, help: str) -> Option:
    return Option(topic, kind, help, only_for_serving=True)


# fmt: off
class Settings(NamedTuple):
    """The value of every setting."""

    watch: Annotated[bool, _serving(Topic.TOOLS,
        kinds.SWITCH, "Reload a script when it, or a file that it sources, changes.")] = False
    http: Annotated[tuple[str, int] | None, _serving(Topic.HTTP,
        kinds.ADDRESS, "Serve Streamable HTTP at /mcp instead of stdio.")] = None
    token_file: Annotated[Path | None, _serving(Topic.HTTP,
        kinds.FILE, "A file with the bearer token that HTTP clients must send. Or set MCPSH_TOKEN.")] = None
    callers: Annotated[Path | None, _serving(Topic.CALLERS,
        kinds.FILE, "A file of callers and their scopes: named tokens, and rules on OAuth claims.")] = None
    oauth_issuer: Annotated[str | None, _serving(Topic.CALLERS,
        kinds.URL, "Accept the access tokens of this OAuth authorization server.")] = None
    resource: Annotated[str | None, _serving(Topic.CALLERS,
        kinds.URL, "For OAuth: the address that clients use for this server.")] = None
    oauth_audience: Annotated[str | None, _serving(Topic.CALLERS,
        kinds.WORD, "The tokens' aud, where that is not the --resource.")] = None
    oauth_scope: Annotated[tuple[str, ...], _serving(Topic.CALLERS,
        kinds.SCOPES, "A scope that clients should always ask the issuer for.")] = ()
    oauth_scope_prefix: Annotated[str | None, _serving(Topic.CALLERS,
        kinds.SCOPE_PREFIX, "What the issuer puts before each scope's name, such as api://app/.")] = None
    oauth_name_claim: Annotated[str | None, _serving(Topic.CALLERS,
        kinds.CLAIM, "The claim that gives a readable $MCP_CALLER, such as email.")] = None
    oauth_jwks: Annotated[Path | str | None, _serving(Topic.CALLERS,
        kinds.FILE_OR_URL, "The issuer's public keys, if they cannot be discovered.")] = None
    oauth_header: Annotated[str | None, _serving(Topic.CALLERS,
        kinds.HEADER, "The header in which a proxy passes the token.")] = None
    no_auth: Annotated[bool, _serving(Topic.HTTP,
        kinds.SWITCH, "Admit everyone with no token: other users, proxies and other machines.")] = False
    allow_host: Annotated[tuple[str, ...], _serving(Topic.HTTP,
        list_of("NAME"), "Another name that clients may use for this server.")] = ()
    allow_origin: Annotated[tuple[str, ...], _serving(Topic.HTTP,
        list_of("URL"), "A web origin that may call this server.")] = ()
    max_sessions: Annotated[int, _serving(Topic.HTTP,
        kinds.COUNT, "HTTP sessions of handshake clients.")] = 1000
    drain: Annotated[float, _serving(Topic.HTTP,
        kinds.DURATION, "How long HTTP calls, or a worker's jobs, may finish after TERM.")] = 60.0
    state_key_file: Annotated[Path | None, _serving(Topic.HTTP,
        kinds.FILE, "A file with the key that replicas share. Or set MCPSH_STATE_KEY.")] = None
    metrics: Annotated[bool, _serving(Topic.HTTP,
        kinds.SWITCH, "Serve /metrics for Prometheus.")] = False
    caller_rate_limit: Annotated[float | None, _serving(Topic.CALLERS,
        kinds.RATE, "The same as --rate-limit, for each caller alone.")] = None
    page_size: Annotated[int, _serving(Topic.ANSWERS,
        kinds.COUNT, "Entries in each page of a list.")] = 1000

    # The defaults of these four are in `Limits`, because tags and legacy servers can set them too.
    timeout: Annotated[float | None, Option(Topic.LIMITS,
        kinds.DURATION, "Longest time for a call, such as 30s or 5m.")] = None
    max_output: Annotated[int | None, Option(Topic.LIMITS,
        kinds.SIZE, "Text kept from a call, such as 50k.")] = None
    max_concurrent: Annotated[int | None, Option(Topic.LIMITS,
        kinds.COUNT, "Calls running at once.")] = None
    stderr: Annotated[str | None, Option(Topic.ANSWERS,
        one_of(STDERR_MODES), "What the model sees of stderr.")] = None

    max_queued: Annotated[int, Option(Topic.LIMITS,
        kinds.COUNT_OR_ZERO, "Calls of one caller that wait for a turn.")] = 1024
    rate_limit: Annotated[float | None, Option(Topic.LIMITS,
        kinds.RATE, "Calls a second, or a rate such as 100/m.")] = None
    enable: Annotated[tuple[str, ...], Option(Topic.TOOLS,
        list_of("GLOB"), "Serve only the tools that match.")] = ()
    disable: Annotated[tuple[str, ...], Option(Topic.TOOLS,
        list_of("GLOB"), "Do not serve the tools that match.")] = ()
    read_only: Annotated[bool, Option(Topic.TOOLS,
        kinds.SWITCH, "Serve only the tools tagged @readonly.")] = False
    sandbox: Annotated[str | None, Option(Topic.TOOLS,
        kinds.POLICY, "Have the kernel confine each script: on, or grants such as 'read=DIR net=HOST'.")] = None
    unknown_tool: Annotated[str, Option(Topic.ANSWERS,
        one_of(("error", "result")), "Answer an unknown tool with -32602, or with an isError result.")] = "error"
    audience: Annotated[str, Option(Topic.ANSWERS,
        one_of(("auto", "model", "program")), "Who reads the results. auto goes by the client's name.")] = "auto"
    ignore_argument: Annotated[tuple[str, ...], Option(Topic.ANSWERS,
        list_of("NAME"), "Drop this argument, unless the tool declares it.")] = ()
    store: Annotated[Path | str | None, Option(Topic.JOBS,
        kinds.STORE, "Where background jobs are kept: a folder, or postgresql://…")] = None
    job_wait: Annotated[float, Option(Topic.JOBS,
        kinds.DURATION, "How long a call waits for its job before it gives a handle.")] = 45.0
    job_ttl: Annotated[float, Option(Topic.JOBS,
        kinds.DURATION, "How long a job's result is kept.")] = 86400.0
    max_jobs: Annotated[int, Option(Topic.JOBS,
        kinds.COUNT, "Running and waiting jobs, for each caller and script.")] = 64
    cwd: Annotated[Path | None, Option(Topic.TOOLS,
        kinds.FOLDER, "The tools' working directory.")] = None
    env_file: Annotated[Path | None, Option(Topic.TOOLS,
        kinds.FILE, "A file of NAME=VALUE lines for the tools' environment.")] = None
    bash: Annotated[str, Option(Topic.TOOLS,
        kinds.PROGRAM, "The bash to run.")] = "bash"
    log_level: Annotated[str | None, Option(Topic.LOG,
        one_of(log.LEVELS), "The least level to log. A server logs from info up.")] = None
    log_file: Annotated[Path | None, Option(Topic.LOG,
        kinds.FILE, "Append the log to this file instead of stderr.")] = None
    log_format: Annotated[str, Option(Topic.LOG,
        one_of(("text", "json")), "One line of text, or of JSON, a record.")] = "text"
    audit_log: Annotated[Path | None, Option(Topic.LOG,
        kinds.FILE, "Record each call here before it runs, and each refusal.")] = None
    # fmt: on

    @property
    def has_named_callers(self) -> bool:
        return bool(self.callers or self.oauth_issuer)

    @property
    def steps_up(self) -> bool:
        """Whether clients get their scopes from the issuer alone, and so can ask it for more."""
        return not (self.callers or self.oauth_header)

    @property
    def limits(self) -> StatedLimits:
        return StatedLimits(self.timeout, self.max_output, self.max_concurrent, self.stderr)

OPTIONS: dict[str, Option] = {name: hint.__metadata__[0] for name, hint in Settings.__annotations__.items()}
FILES = [name for name, option in OPTIONS.items() if option.kind is kinds.FILE]

def flag(name: str) -> str:
    return "--" + name.replace("_", "-")

def variable(name: str) -> str:
    return f"MCPSH_{name.upper()}"
